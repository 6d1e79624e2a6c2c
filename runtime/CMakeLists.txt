find_package(nlohmann_json REQUIRED)

add_subdirectory(text)
add_subdirectory(chat)
add_subdirectory(checkpoint)

volley_library(volley_runtime FOLDERS model engine engine/scheduler experts)
target_link_libraries(volley_runtime PUBLIC volley_text volley_checkpoint volley_planner volley_parallel)
