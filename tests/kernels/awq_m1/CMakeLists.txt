volley_tests(awq_m1_test LIBRARIES volley_kernels)
# It decodes millions of weights.
set_source_files_properties(contract.cc PROPERTIES COMPILE_OPTIONS -O1)
