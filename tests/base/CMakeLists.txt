volley_tests(base_test LIBRARIES volley_base)
