find_package(nlohmann_json REQUIRED)

volley_library(volley_planner)
target_link_libraries(volley_planner PUBLIC volley_kernels PRIVATE nlohmann_json::nlohmann_json)
