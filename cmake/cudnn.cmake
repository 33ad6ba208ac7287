# cuDNN's attention and convolution need cudnn.h and NVIDIA's header-only front end, which the
# toolkit lacks. Set CUDNN_FRONTEND_INCLUDE_DIR to use a copy of your own. Without them, both use
# our kernels.

option(SHARDGRAD_CUDNN "Use cuDNN if its headers can be found or fetched" ON)

set(cudnn_frontend_version 1.19.1)
set(cudnn_frontend_sha256 241fba15057135fed04223c5e7171a44bb407cb67d706255f072192553984792)

# Only the headers are used, so the same wheel serves every machine.
function(shardgrad_fetch_cudnn_frontend folder)
  find_package(Python3 QUIET COMPONENTS Interpreter)
  if(NOT Python3_FOUND)
    return()
  endif()
  execute_process(
    COMMAND ${Python3_EXECUTABLE} -m pip download nvidia-cudnn-frontend==${cudnn_frontend_version}
            --no-deps --only-binary=:all: --python-version=3.11 --platform=manylinux_2_28_x86_64
            --dest=${folder} --retries=1 --timeout=10 --no-input --disable-pip-version-check
    TIMEOUT 60 OUTPUT_FILE ${folder}.log ERROR_FILE ${folder}.log)
  file(GLOB wheels ${folder}/*.whl)
  foreach(wheel IN LISTS wheels)
    file(SHA256 ${wheel} sha256)
    if(sha256 STREQUAL cudnn_frontend_sha256)
      file(ARCHIVE_EXTRACT INPUT ${wheel} DESTINATION ${folder} PATTERNS include)
    else()
      message(WARNING "${wheel} is ignored: its SHA-256 is not ${cudnn_frontend_sha256}.")
    endif()
    file(REMOVE ${wheel})
  endforeach()
endfunction()

# The version that a header's macros give; empty if there is no such header.
function(shardgrad_header_version result header prefix)
  set(parts "")
  if(EXISTS ${header})
    file(STRINGS ${header} parts REGEX "^#define ${prefix}(MAJOR|MINOR|PATCH)[A-Z_]* +[0-9]+$")
    list(TRANSFORM parts REPLACE ".* " "")
  endif()
  list(JOIN parts . version)
  set(${result} "${version}" PARENT_SCOPE)
endfunction()

function(shardgrad_find_cudnn)
  set(without "shardgrad attention and conv2d on CUDA: our own kernels only, because")
  if(NOT SHARDGRAD_CUDNN)
    message(STATUS "${without} SHARDGRAD_CUDNN is off")
    return()
  endif()
  find_path(CUDNN_INCLUDE_DIR cudnn.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
  shardgrad_header_version(cudnn_version ${CUDNN_INCLUDE_DIR}/cudnn_version.h CUDNN_)
  if(NOT cudnn_version MATCHES "^9\\.")
    message(STATUS "${without} cudnn.h of cuDNN 9 was not found")
    return()
  endif()

  find_path(CUDNN_FRONTEND_INCLUDE_DIR cudnn_frontend.h HINTS ${CUDNN_INCLUDE_DIR})
  set(frontend ${CUDNN_FRONTEND_INCLUDE_DIR})
  shardgrad_header_version(version ${frontend}/cudnn_frontend_version.h CUDNN_FRONTEND_)
  if(NOT version VERSION_GREATER_EQUAL cudnn_frontend_version)
    set(fetched ${PROJECT_BINARY_DIR}/cudnn-frontend-${cudnn_frontend_version})
    set(frontend ${fetched}/include)
    set(version ${cudnn_frontend_version})
    if(NOT EXISTS ${frontend}/cudnn_frontend.h)
      shardgrad_fetch_cudnn_frontend(${fetched})
    endif()
    if(NOT EXISTS ${frontend}/cudnn_frontend.h)
      message(STATUS "${without} cuDNN's front end ${version} was not found, and pip could not "
                     "fetch nvidia-cudnn-frontend (if pip ran, see ${fetched}.log)")
      return()
    endif()
  endif()
  message(STATUS "shardgrad attention and conv2d on CUDA: cuDNN ${cudnn_version} with front end "
                 "${version}, and our own kernels")

  # The front end only describes work, and optimising or instrumenting it is slow. Its folders
  # count as the system's, which silences their warnings; the compiler's own must keep their order.
  set(source ${PROJECT_SOURCE_DIR}/kernels/cuda/cudnn_graph.cpp)
  set_property(SOURCE ${source} PROPERTY COMPILE_DEFINITIONS SHARDGRAD_WITH_CUDNN)
  set(options -O0 -g0 -fno-sanitize=all -idirafter${CUDNN_INCLUDE_DIR})
  if(NOT frontend IN_LIST CMAKE_CXX_IMPLICIT_INCLUDE_DIRECTORIES)
    list(APPEND options -isystem${frontend})
  endif()
  set_property(SOURCE ${source} PROPERTY COMPILE_OPTIONS ${options})
endfunction()

shardgrad_find_cudnn()
set_property(SOURCE ${PROJECT_SOURCE_DIR}/kernels/cuda/cudnn_graph.cpp
  PROPERTY SKIP_PRECOMPILE_HEADERS ON)
