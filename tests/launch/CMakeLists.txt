find_package(CURL REQUIRED)
find_package(MPI REQUIRED COMPONENTS C)

volley_tests(launch_test LIBRARIES volley_launch CURL::libcurl nlohmann_json::nlohmann_json)
target_compile_definitions(launch_test PRIVATE VOLLEY_MPIRUN="${MPIEXEC_EXECUTABLE}")
add_dependencies(launch_test volley)
