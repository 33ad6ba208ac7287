# Finds CUDA, and sets SHARDGRAD_WITH_CUDA. Only the runtime is linked, statically; cuBLASLt, cuDNN
# and NCCL are opened when a GPU first needs them.

set(SHARDGRAD_WITH_CUDA OFF)
if(SHARDGRAD_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
  find_package(CUDAToolkit 12.4 QUIET)
  find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
  if(CMAKE_CUDA_COMPILER AND CUDAToolkit_FOUND AND NCCL_INCLUDE_DIR)
    set(SHARDGRAD_WITH_CUDA ON)
  elseif(NOT SHARDGRAD_CUDA STREQUAL AUTO)
    message(FATAL_ERROR "SHARDGRAD_CUDA needs nvcc 12.4 or later, and NCCL's header.")
  endif()
endif()
if(NOT SHARDGRAD_WITH_CUDA)
  message(STATUS "shardgrad devices: cpu (CUDA needs nvcc 12.4 or later, and NCCL's header)")
  return()
endif()

if(NOT CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90)  # the last brings PTX, for later cards
endif()
enable_language(CUDA)
if(NOT cuda_std_20 IN_LIST CMAKE_CUDA_COMPILE_FEATURES)  # CMake before 3.25.2 does not know it
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  list(APPEND CMAKE_CUDA_COMPILE_FEATURES cuda_std_20)
endif()
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_RUNTIME_LIBRARY None)
message(STATUS "shardgrad devices: cpu, cuda (${CMAKE_CUDA_ARCHITECTURES})")

include(${CMAKE_CURRENT_LIST_DIR}/cudnn.cmake OPTIONAL)
