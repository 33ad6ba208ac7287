# Settings for the project's own targets. There is no -march: kernels choose at run time.

if(PROJECT_IS_TOP_LEVEL)
  if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
  endif()
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
  set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

# Options structs are filled with designated initialisers, which leave fields out on purpose.
set(warnings -Wall -Wextra -Wpedantic -Wno-missing-field-initializers)
if(CMAKE_CXX_COMPILER_ID MATCHES Clang)
  list(APPEND warnings -Wno-pass-failed)  # one "omp simd" loop serves types that do not vectorise
endif()
if(SHARDGRAD_WERROR)
  list(APPEND warnings -Werror)
  add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:--Werror=all-warnings>")
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${warnings}>")

# -O3 pays only in the kernels, which ask for it, and doubles the compile time elsewhere.
string(REPLACE "-O3" "-O2" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")

if(SHARDGRAD_SANITIZE)
  foreach(flag -fsanitize=${SHARDGRAD_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
    add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${flag}>")
  endforeach()
  add_link_options(-fsanitize=${SHARDGRAD_SANITIZE})
  if(SHARDGRAD_SANITIZE MATCHES address)
    add_compile_definitions(SHARDGRAD_ASAN)
  endif()
endif()

# A project that includes this one and names no build type still gets a fast library.
if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  add_compile_options(-O2)
endif()

# Parsing the same headers again is half of the build's time.
function(shardgrad_precompile target)
  if(NOT ARGV1 STREQUAL REUSE_FROM)
    list(TRANSFORM ARGN REPLACE "<(.*)>" "$<$<COMPILE_LANGUAGE:CXX>:<\\1$<ANGLE-R>>")
    list(PREPEND ARGN PRIVATE)
  endif()
  target_precompile_headers(${target} ${ARGN})
endfunction()

# Adds sources to a target, with OPTIONS. Files of one folder instantiate the same templates, so up to
# BATCH of them are compiled as one; batches stay small, so that an edit rebuilds in seconds. A file
# with definitions of its own is compiled alone.
function(shardgrad_add_sources target)
  cmake_parse_arguments(PARSE_ARGV 1 arg NO_PRECOMPILED_HEADERS BATCH "OPTIONS;SOURCES")
  set(compiled "")
  foreach(source IN LISTS arg_SOURCES)
    get_property(definitions SOURCE ${source} PROPERTY COMPILE_DEFINITIONS)
    if(NOT SHARDGRAD_UNITY OR definitions)
      list(APPEND compiled ${source})
      continue()
    endif()
    cmake_path(RELATIVE_PATH source BASE_DIRECTORY ${PROJECT_SOURCE_DIR} OUTPUT_VARIABLE name)
    string(REGEX MATCH "^[^/]+/([^/]+/)?(cuda/)?" folder ${name})
    string(MAKE_C_IDENTIFIER ${folder} folder)
    math(EXPR place "0${files_${folder}} % ${arg_BATCH}")
    math(EXPR files_${folder} "${place} + 1")
    if(place EQUAL 0)  # a batch is named after its first file
      string(MAKE_C_IDENTIFIER from_${name} batch_${folder})
      list(APPEND compiled ${CMAKE_CURRENT_BINARY_DIR}/batches/${batch_${folder}}.cpp)
    endif()
    string(APPEND text_${batch_${folder}} "#include \"${source}\"\n")
  endforeach()
  foreach(file IN LISTS compiled)
    cmake_path(GET file STEM name)
    if(DEFINED text_${name})
      file(CONFIGURE OUTPUT ${file} CONTENT "${text_${name}}" @ONLY)
    endif()
  endforeach()
  target_sources(${target} PRIVATE ${compiled})
  set_property(SOURCE ${compiled} APPEND PROPERTY COMPILE_OPTIONS ${arg_OPTIONS})
  if(arg_NO_PRECOMPILED_HEADERS)
    set_property(SOURCE ${compiled} PROPERTY SKIP_PRECOMPILE_HEADERS ON)
  endif()
endfunction()

# For code that runs once a step or less often. It compiles in two thirds of the time.
set(SHARDGRAD_LIGHT_OPTIMISATION $<$<CONFIG:Release>:-O1>)
# On x86, GCC 13 and later refuse a header precompiled at -O2 unless these two settings stay on.
include(CheckCXXCompilerFlag)
check_cxx_compiler_flag(-munroll-only-small-loops SHARDGRAD_HAS_SMALL_LOOPS_FLAG)
if(SHARDGRAD_HAS_SMALL_LOOPS_FLAG)
  list(APPEND SHARDGRAD_LIGHT_OPTIMISATION
    $<$<CONFIG:Release>:-munroll-only-small-loops> $<$<CONFIG:Release>:-mvzeroupper>)
endif()
