find_package(fmt REQUIRED)
find_package(Threads REQUIRED)

volley_library(volley_base)
target_link_libraries(volley_base PUBLIC fmt::fmt Threads::Threads)
