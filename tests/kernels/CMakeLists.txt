volley_tests(kernels_test LIBRARIES volley_kernels)
# These fill and compare millions of values.
set_source_files_properties(comparison.cc twin.cc PROPERTIES COMPILE_OPTIONS -O1)
