find_package(CURL 7.85 REQUIRED)
find_package(OpenSSL REQUIRED)
find_package(Threads REQUIRED)

volley_library(volley_checkpoint)
target_link_libraries(volley_checkpoint
  PUBLIC volley_planner volley_text
  PRIVATE nlohmann_json::nlohmann_json CURL::libcurl OpenSSL::Crypto Threads::Threads)

add_subdirectory(synth)
