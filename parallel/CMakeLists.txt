find_package(MPI REQUIRED COMPONENTS C)

if(VOLLEY_CUDA)
  # Only the header: the library is opened when a job needs it.
  find_path(NCCL_INCLUDE_DIR nccl.h REQUIRED)
  volley_library(volley_parallel FOLDERS startup transport nccl)
  target_include_directories(volley_parallel SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
  target_link_libraries(volley_parallel PRIVATE ${CMAKE_DL_LIBS})
else()
  volley_library(volley_parallel FOLDERS startup transport no_nccl)
endif()
target_link_libraries(volley_parallel PUBLIC volley_kernels PRIVATE MPI::MPI_C)
target_compile_definitions(volley_parallel PRIVATE OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)

# Before glibc 2.34, shm_open is in librt.
target_link_libraries(volley_parallel PRIVATE rt)
