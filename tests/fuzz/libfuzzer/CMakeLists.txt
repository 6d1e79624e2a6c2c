# Only clang can link it: see scripts/fuzz.
add_executable(fuzzer EXCLUDE_FROM_ALL entry_points.cc)
target_link_libraries(fuzzer PRIVATE volley_fuzz_targets)
target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
