find_package(hwy REQUIRED)

if(VOLLEY_CUDA)
  volley_library(volley_kernels FOLDERS formats ops scratch reference cpu
                 cuda cuda/common cuda/gemm cuda/gemv cuda/moe cuda/attention cuda/gdn cuda/hyper cuda/sampling cuda/drafts
                 cuda/vision)
  target_link_libraries(volley_kernels PUBLIC CUDA::cudart_static)
  # Hopper's wgmma is only in sm_90a, which runs on the same cards as sm_90.
  list(TRANSFORM CMAKE_CUDA_ARCHITECTURES REPLACE "^90$" "90-real;90-virtual" OUTPUT_VARIABLE codes)
  list(TRANSFORM codes REPLACE "^90-real$" "90a-real")
  set_target_properties(volley_kernels PROPERTIES CUDA_ARCHITECTURES "${codes}")
  string(REPLACE ";" ", " built_for "${CMAKE_CUDA_ARCHITECTURES}")
  set_source_files_properties(cuda/devices.cc PROPERTIES COMPILE_DEFINITIONS "VOLLEY_CUDA_ARCHITECTURES=\"${built_for}\"")
else()
  volley_library(volley_kernels FOLDERS formats ops scratch reference cpu no_cuda)
endif()
target_link_libraries(volley_kernels PUBLIC volley_base PRIVATE hwy::hwy)
