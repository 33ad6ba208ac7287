# Every C++ example of the manual is compiled: cut out as PAGE_N.inc for a file here to include, or
# else found word for word in one of the sources that the manual quotes.
set(quoted kernels/functors.h autograd/ops/elementwise.cpp tests/ops/rows/elementwise.cpp)
file(GLOB given_to_students RELATIVE ${PROJECT_SOURCE_DIR}
  ${PROJECT_SOURCE_DIR}/samples/lessons/*/*.h ${PROJECT_SOURCE_DIR}/samples/lessons/*/checks.cpp)
list(APPEND quoted ${given_to_students})
file(GLOB pages CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}
  ${PROJECT_SOURCE_DIR}/README.md ${PROJECT_SOURCE_DIR}/docs/*.md ${PROJECT_SOURCE_DIR}/docs/*/*.md)

set(compiled "")
file(GLOB includers CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} ${CMAKE_CURRENT_SOURCE_DIR}/*.cpp)
foreach(source IN LISTS quoted includers)
  file(READ ${PROJECT_SOURCE_DIR}/${source} text)
  string(REGEX REPLACE "[ \n]+" " " text "${text}")
  string(APPEND compiled "${text}")
endforeach()

foreach(page IN LISTS pages)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${page})
  file(READ ${PROJECT_SOURCE_DIR}/${page} text)
  cmake_path(GET page STEM name)
  set(number 0)
  while(text MATCHES "```cpp\n([^`]*)```(.*)")
    set(example "${CMAKE_MATCH_1}")
    set(text "${CMAKE_MATCH_2}")
    math(EXPR number "${number} + 1")
    file(CONFIGURE OUTPUT ${name}_${number}.inc CONTENT "${example}" @ONLY)
    string(REGEX REPLACE "[ \n]+" " " words " ${example}")
    string(FIND "${compiled}" "${words}" quotation)
    if(quotation EQUAL -1 AND NOT compiled MATCHES "${name}_${number}.inc" AND NOT page STREQUAL README.md)
      message(SEND_ERROR "Example ${number} of ${page} is not compiled: see tests/docs/examples.cpp")
    endif()
  endwhile()
endforeach()

file(GLOB only_compiled CONFIGURE_DEPENDS *examples.cpp)
add_library(doc_examples OBJECT ${only_compiled})
target_include_directories(doc_examples PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(doc_examples PRIVATE shardgrad_headers)
target_compile_options(doc_examples PRIVATE -O0)

# The recipes are also run.
add_library(docs_tests OBJECT recipes_test.cpp)
target_link_libraries(docs_tests PUBLIC test_support)
target_compile_options(docs_tests PRIVATE -O0)
shardgrad_precompile(docs_tests REUSE_FROM test_support)
shardgrad_test_program(test_docs docs_tests shardgrad docs "")
target_include_directories(docs_tests PRIVATE ${CMAKE_CURRENT_BINARY_DIR})

# The README's is a whole program. Guessing would give a loss of 0.69.
configure_file(${CMAKE_CURRENT_BINARY_DIR}/README_1.inc readme_example.cpp COPYONLY)
add_executable(readme_example ${CMAKE_CURRENT_BINARY_DIR}/readme_example.cpp)
target_link_libraries(readme_example PRIVATE shardgrad)
set_target_properties(readme_example PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
add_test(NAME ReadmeExample.Learns COMMAND readme_example)
set_tests_properties(ReadmeExample.Learns PROPERTIES
  ENVIRONMENT SHARDGRAD_RANKS=3 PASS_REGULAR_EXPRESSION "^0\\.[012][0-9]*\n$" TIMEOUT 60)
