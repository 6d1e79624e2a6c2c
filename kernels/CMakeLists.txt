find_package(hwy REQUIRED)

if(VOLLEY_CUDA)
  volley_library(volley_kernels FOLDERS formats ops scratch reference cpu cuda)
  target_link_libraries(volley_kernels PUBLIC CUDA::cudart_static)
else()
  volley_library(volley_kernels FOLDERS formats ops scratch reference cpu no_cuda)
endif()
target_link_libraries(volley_kernels PUBLIC volley_base PRIVATE hwy::hwy)
