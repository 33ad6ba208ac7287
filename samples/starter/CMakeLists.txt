# Copy this folder anywhere. It uses an installed shardgrad, or fetches one:
#   cmake -B build -DCMAKE_PREFIX_PATH=PREFIX    or    cmake -B build -DSHARDGRAD_GIT_URL=URL
cmake_minimum_required(VERSION 3.22)
project(starter LANGUAGES CXX)

if(SHARDGRAD_GIT_URL)
  include(FetchContent)
  FetchContent_Declare(shardgrad GIT_REPOSITORY ${SHARDGRAD_GIT_URL} GIT_TAG origin/HEAD)
  FetchContent_MakeAvailable(shardgrad)
else()
  find_package(shardgrad 0.1 REQUIRED)
endif()

add_executable(starter main.cpp)
target_link_libraries(starter PRIVATE shardgrad::shardgrad)

find_package(GTest)
if(GTest_FOUND)
  enable_testing()
  add_executable(snake_test snake_test.cpp)
  target_link_libraries(snake_test PRIVATE shardgrad::testing GTest::gtest_main)
  add_test(NAME snake COMMAND snake_test)
endif()
