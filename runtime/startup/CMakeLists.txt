# Its pkg-config file would also ask for the headers of libxml2.
find_path(HWLOC_INCLUDE_DIR hwloc.h REQUIRED)
find_library(HWLOC_LIBRARY hwloc REQUIRED)

volley_library(volley_startup)
volley_messages(volley_startup PROTOS startup.proto)
target_include_directories(volley_startup PUBLIC ${CMAKE_CURRENT_BINARY_DIR}/generated)
target_include_directories(volley_startup SYSTEM PRIVATE ${HWLOC_INCLUDE_DIR})
target_link_libraries(volley_startup PUBLIC volley_runtime PRIVATE ${HWLOC_LIBRARY})
# All of it runs once, and protobuf's headers are slow to optimise.
target_compile_options(volley_startup PRIVATE -O0 -U_FORTIFY_SOURCE)
