# An op with its own CPU loop and CUDA kernel. Copy this folder anywhere, and then:
#   cmake -B build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build && ctest --test-dir build
cmake_minimum_required(VERSION 3.22)
project(own_kernel LANGUAGES CXX)

find_package(shardgrad 0.1 REQUIRED)
find_package(GTest REQUIRED)

include(CheckLanguage)
check_language(CUDA)
if(CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_ARCHITECTURES 80 CACHE STRING "The oldest card to compile for")
  set(CMAKE_CUDA_STANDARD 17)  # the kernel sees only pointers and sizes
  enable_language(CUDA)
endif()

add_library(decay decay.cpp)
target_link_libraries(decay PUBLIC shardgrad::shardgrad)
if(CMAKE_CUDA_COMPILER)
  target_sources(decay PRIVATE scan.cu)
  target_compile_definitions(decay PUBLIC DECAY_WITH_CUDA)
endif()

enable_testing()
add_executable(decay_test decay_test.cpp)
target_link_libraries(decay_test PRIVATE decay shardgrad::testing GTest::gtest_main)
add_test(NAME decay_test COMMAND decay_test)
