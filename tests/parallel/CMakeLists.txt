find_package(MPI REQUIRED COMPONENTS C)

# Every rank runs every test, so the program has its own main and ctest starts it through mpirun.
add_executable(parallel_test main.cc world_test.cc communicator_test.cc setup_test.cc)
target_link_libraries(parallel_test PRIVATE volley_parallel GTest::gmock)
target_compile_options(parallel_test PRIVATE -O0)

function(add_mpi_test name filter timeout)
  add_test(NAME ${name} COMMAND ${MPIEXEC_EXECUTABLE} -np 4 --allow-run-as-root --oversubscribe --bind-to none
           --mca pml ob1 --mca btl self,sm ${ARGN} $<TARGET_FILE:parallel_test> --gtest_filter=${filter} ${timeout})
  set_tests_properties(${name} PROPERTIES TIMEOUT 600 SKIP_REGULAR_EXPRESSION "SKIPPED")
endfunction()

add_mpi_test(Parallel.World "*World.*" 120)
# Without single-copy transfers, a large message moves only while its sender calls MPI.
add_mpi_test(Parallel.WorldByCopies "*World.*" 120 --mca smsc ^cma,xpmem,knem)
add_mpi_test(Parallel.HostCommunicator "Host/*" 120)
add_mpi_test(Parallel.NcclCommunicator "Cuda/*" 120)
add_mpi_test(Parallel.Setup "Setup.*" 120)
add_mpi_test(Parallel.Deadlines "Deadline.*" 1)

if(VOLLEY_CUDA)
  target_sources(parallel_test PRIVATE link_log_test.cc peer_sums_test.cc)
  foreach(place Peer Pinned)
    add_mpi_test(Parallel.${place}Sums "${place}*" 120)
    add_mpi_test(Parallel.${place}Deadline "${place}*.DISABLED_*" "120;--gtest_also_run_disabled_tests")
    set_tests_properties(Parallel.${place}Deadline PROPERTIES PASS_REGULAR_EXPRESSION
                         "waiting for rank 3's share of a sum")
  endforeach()
endif()
