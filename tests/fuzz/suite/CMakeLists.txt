volley_tests(fuzz_test LIBRARIES volley_fuzz_targets)
string(LENGTH "${VOLLEY_SANITIZERS}" sanitized)
target_compile_definitions(fuzz_test PRIVATE VOLLEY_SANITIZED=$<BOOL:${sanitized}>)
