find_package(CURL REQUIRED)

volley_tests(rpc_test LIBRARIES volley_control CURL::libcurl)
