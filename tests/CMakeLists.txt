shardgrad_require(GTest "libgtest-dev and libgmock-dev" CONFIG)
include(GoogleTest)

add_library(test_support STATIC support/checks.cpp support/process.cpp)
target_include_directories(test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(test_support PUBLIC
  shardgrad fmt::fmt nlohmann_json::nlohmann_json GTest::gmock)
target_compile_definitions(test_support PUBLIC SHARDGRAD_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_compile_definitions(test_support PRIVATE
  SHARDGRAD_PROGRAM_DIR="${CMAKE_RUNTIME_OUTPUT_DIRECTORY}"
  SHARDGRAD_MPIEXEC="$<$<BOOL:${MPI_CXX_FOUND}>:${MPIEXEC_EXECUTABLE}>")
target_compile_options(test_support PRIVATE -O0)

# One program for each folder. Tests are compiled without optimisation, which is quicker overall.
function(shardgrad_test_folder folder)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  if(NOT sources)
    return()
  endif()
  add_executable(test_${folder} ${sources})
  target_link_libraries(test_${folder} PRIVATE test_support GTest::gtest_main)
  target_compile_options(test_${folder} PRIVATE -O0)
  set_target_properties(test_${folder} PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  # Idle threads sleep, so that tests running side by side do not spin against each other.
  gtest_discover_tests(test_${folder} DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES TEST_FILTER "-*.DISABLED_*"
    PROPERTIES LABELS ${folder} TIMEOUT 300 ENVIRONMENT OMP_WAIT_POLICY=passive)
endfunction()

foreach(folder IN LISTS SHARDGRAD_FOLDERS ITEMS ops)
  shardgrad_test_folder(${folder})
endforeach()

if(SHARDGRAD_BUILD_PROGRAMS)
  shardgrad_require(ZLIB zlib1g-dev)
  shardgrad_test_folder(programs)
  add_dependencies(test_programs train_gpt train_mlp train_transformer bench)
  target_link_libraries(test_programs PRIVATE ZLIB::ZLIB)
endif()

set_property(SOURCE core/layering_test.cpp PROPERTY COMPILE_DEFINITIONS
  SHARDGRAD_UMBRELLA_HEADER="${PROJECT_BINARY_DIR}/include/shardgrad/shardgrad.h")

# The README's example, cut out of the page. Guessing would give a loss of 0.69.
file(READ ${PROJECT_SOURCE_DIR}/README.md readme)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/README.md)
string(REGEX MATCH "```cpp\n([^`]*)```" example "${readme}")
file(CONFIGURE OUTPUT readme_example.cpp CONTENT "${CMAKE_MATCH_1}" @ONLY)
add_executable(readme_example ${CMAKE_CURRENT_BINARY_DIR}/readme_example.cpp)
target_link_libraries(readme_example PRIVATE shardgrad)
set_target_properties(readme_example PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
add_test(NAME ReadmeExample.Learns COMMAND readme_example)
set_tests_properties(ReadmeExample.Learns PROPERTIES
  ENVIRONMENT SHARDGRAD_RANKS=3 PASS_REGULAR_EXPRESSION "^0\\.[012][0-9]*\n$" TIMEOUT 60)
