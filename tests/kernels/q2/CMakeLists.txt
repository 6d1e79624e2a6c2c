volley_tests(q2_test LIBRARIES volley_kernels)
