volley_tests(text_test LIBRARIES volley_text)
