# volley_library(NAME [FOLDERS dir...]): a static library of the sources in the current folder and in FOLDERS.
function(volley_library name)
  cmake_parse_arguments(ARG "" "" "FOLDERS" ${ARGN})
  add_library(${name} STATIC)
  foreach(folder . ${ARG_FOLDERS})
    file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cc ${folder}/*.cu ${folder}/*.h)
    list(FILTER sources EXCLUDE REGEX "/main\\.cc$")
    target_sources(${name} PRIVATE ${sources})
  endforeach()
  set_target_properties(${name} PROPERTIES LINKER_LANGUAGE CXX)
  target_include_directories(${name} PUBLIC ${PROJECT_SOURCE_DIR})
endfunction()

# volley_tests(NAME LIBRARIES target...): one GoogleTest program from the sources in the current folder.
function(volley_tests name)
  cmake_parse_arguments(ARG "" "" "LIBRARIES" ${ARGN})
  file(GLOB sources CONFIGURE_DEPENDS *.cc)
  if(NOT sources)
    return()
  endif()
  add_executable(${name} ${sources})
  target_link_libraries(${name} PRIVATE ${ARG_LIBRARIES} GTest::gmock GTest::gtest_main)
  # GoogleTest's macros are slow to optimise, and the code under test is in the libraries.
  target_compile_options(${name} PRIVATE -O0)
  # Tests name their data relative to the source root, so that they can run from a copy of it.
  gtest_discover_tests(${name} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR} DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES)
endfunction()
