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
