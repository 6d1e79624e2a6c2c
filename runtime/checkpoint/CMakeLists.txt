find_package(CURL REQUIRED)

volley_library(volley_checkpoint)
target_link_libraries(volley_checkpoint PUBLIC volley_planner PRIVATE nlohmann_json::nlohmann_json CURL::libcurl)
