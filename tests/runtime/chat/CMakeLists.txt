volley_tests(chat_test LIBRARIES volley_chat)
