cmake_minimum_required(VERSION 3.22)
project(shardgrad VERSION 0.1.0 LANGUAGES CXX
        DESCRIPTION "Tensors, autograd and distributed training in C++20")

option(SHARDGRAD_BUILD_PROGRAMS "Build the samples and tools" ${PROJECT_IS_TOP_LEVEL})
option(SHARDGRAD_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(SHARDGRAD_WERROR "Treat compiler warnings as errors" OFF)
set(SHARDGRAD_MPI AUTO CACHE STRING "The MPI back end: ON, OFF, or AUTO to use it if found")
set(SHARDGRAD_CUDA AUTO CACHE STRING "The CUDA back end: ON, OFF, or AUTO to use it if found")
set(SHARDGRAD_SANITIZE "" CACHE STRING "Sanitizers, as for -fsanitize: address,undefined or thread")

include(cmake/compiler.cmake)
include(cmake/dependencies.cmake)
include(cmake/cuda.cmake)
include(cmake/library.cmake)

if(SHARDGRAD_BUILD_PROGRAMS)
  add_subdirectory(samples)
  add_subdirectory(tools)
endif()
if(SHARDGRAD_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
