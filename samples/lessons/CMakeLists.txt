# Builds one program for each lesson, within shardgrad or as the top of a students' tree.
cmake_minimum_required(VERSION 3.22)

# BORROWED holds the files of shardgrad's source that a problems.toml lists under `borrows`.
if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  project(course LANGUAGES CXX)
  find_package(shardgrad REQUIRED HINTS ${PROJECT_SOURCE_DIR}/library)
  set(BORROWED ${PROJECT_SOURCE_DIR}/borrowed)
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
  set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
  set(CMAKE_ARCHIVE_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/answers)
  add_compile_options(-g1 -Wall -Werror=return-type)
else()
  set(BORROWED ${PROJECT_SOURCE_DIR})
endif()

# The library does the arithmetic, so the lessons need no optimisation, and compile sooner without.
add_compile_options(-O0)
add_compile_definitions(_GLIBCXX_ASSERTIONS)

add_library(grading STATIC grading/checks.cpp)
target_include_directories(grading PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(grading PUBLIC shardgrad::shardgrad fmt::fmt)
target_precompile_headers(grading PRIVATE grading/checks.h)

file(GLOB lessons CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} [0-9][0-9]_*)
foreach(lesson IN LISTS lessons)
  string(SUBSTRING ${lesson} 3 -1 name)
  # A missing answer must not stop the other lessons from being built.
  file(GLOB answer CONFIGURE_DEPENDS ${lesson}/${name}.cpp)
  if(NOT answer)
    continue()
  endif()
  # The student's file is a library of its own, so that the grader can list what it calls.
  add_library(answer_${lesson} STATIC ${lesson}/${name}.cpp)
  target_link_libraries(answer_${lesson} PUBLIC grading)
  add_executable(lesson_${lesson} ${lesson}/checks.cpp)
  target_link_libraries(lesson_${lesson} PRIVATE answer_${lesson})
  target_precompile_headers(answer_${lesson} REUSE_FROM grading)
  target_precompile_headers(lesson_${lesson} REUSE_FROM grading)
  include(${lesson}/lesson.cmake OPTIONAL)
endforeach()
