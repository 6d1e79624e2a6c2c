find_package(nlohmann_json REQUIRED)
find_package(tomlplusplus REQUIRED)

file(GLOB built_in_files CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/configs ${PROJECT_SOURCE_DIR}/configs/*/*.toml
     ${PROJECT_SOURCE_DIR}/configs/models/*.json)
foreach(name ${built_in_files})
  file(READ ${PROJECT_SOURCE_DIR}/configs/${name} text)
  string(APPEND BUILT_IN_FILES "    BuiltInFile{\"${name}\", R\"file(${text})file\"},\n")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/configs/${name})
endforeach()
configure_file(built_in_files.h.in generated/planner/built_in_files.h @ONLY)

volley_library(volley_planner FOLDERS hardware cost search)
target_include_directories(volley_planner PUBLIC ${CMAKE_CURRENT_BINARY_DIR}/generated)
target_link_libraries(volley_planner PUBLIC volley_model PRIVATE nlohmann_json::nlohmann_json tomlplusplus::tomlplusplus)
# Code that runs once and is slow to optimise.
set_source_files_properties(plan_file.cc hardware/toml_table.cc PROPERTIES COMPILE_OPTIONS "-O0;-U_FORTIFY_SOURCE")
