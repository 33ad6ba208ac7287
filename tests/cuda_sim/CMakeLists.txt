# A CUDA device, cuBLASLt and NCCL, simulated on the CPU. It uses their headers but never links them.

find_package(Threads REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS
  machine/*.cpp kernels/*.cpp runtime/*.cpp cublas/*.cpp nccl/*.cpp)
add_library(cuda_sim OBJECT ${sources})
cmake_path(GET CMAKE_CURRENT_SOURCE_DIR PARENT_PATH include_root)
target_include_directories(cuda_sim PUBLIC ${include_root})
target_include_directories(cuda_sim SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(cuda_sim PRIVATE fmt::fmt Threads::Threads ${CMAKE_DL_LIBS})
target_compile_options(cuda_sim PRIVATE -O2)
set_target_properties(cuda_sim PROPERTIES CXX_VISIBILITY_PRESET default)

# Adds .cu files to a target, compiled as C++ for the simulator. Each goes through a wrapper, so the
# file itself keeps its language for nvcc. The program must link cuda_sim itself.
function(cuda_sim_kernels target)
  # Kernels are far too slow without optimisation, but sanitizers make -O2 slow to compile.
  set(options -O2)
  if(SHARDGRAD_SANITIZE)
    set(options -O1)
  endif()
  list(APPEND options -fno-strict-aliasing -Wno-unknown-pragmas)
  if(NOT SHARDGRAD_SANITIZE MATCHES undefined)
    # A device faults on a misaligned access, which the CPU would let pass.
    list(APPEND options -fsanitize=alignment -fsanitize-undefined-trap-on-error)
  endif()
  foreach(file IN LISTS ARGN)
    cmake_path(ABSOLUTE_PATH file NORMALIZE)
    cmake_path(RELATIVE_PATH file BASE_DIRECTORY ${PROJECT_SOURCE_DIR} OUTPUT_VARIABLE name)
    string(MAKE_C_IDENTIFIER ${name} name)
    set(wrapper ${CMAKE_CURRENT_BINARY_DIR}/${target}_kernels/${name}.cpp)
    file(CONFIGURE OUTPUT ${wrapper} CONTENT
      "#include \"cuda_sim/kernels/prelude.h\"\n#include \"${file}\"\n")
    configure_file(${CMAKE_CURRENT_FUNCTION_LIST_DIR}/.clang-tidy ${target}_kernels/.clang-tidy COPYONLY)
    target_sources(${target} PRIVATE ${wrapper})
    set_source_files_properties(${wrapper} TARGET_DIRECTORY ${target}
      PROPERTIES COMPILE_OPTIONS "${options}")
  endforeach()
  target_include_directories(${target} PRIVATE
    $<TARGET_PROPERTY:cuda_sim,INTERFACE_INCLUDE_DIRECTORIES>)
  target_include_directories(${target} SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
endfunction()

include(GoogleTest)
file(GLOB kernel_tests CONFIGURE_DEPENDS tests/*.cu)
file(GLOB host_tests CONFIGURE_DEPENDS tests/*.cpp)
add_executable(test_cuda_sim ${host_tests})
cuda_sim_kernels(test_cuda_sim ${kernel_tests})
target_link_libraries(test_cuda_sim PRIVATE cuda_sim GTest::gmock GTest::gtest_main)
target_compile_options(test_cuda_sim PRIVATE -O0)
set_target_properties(test_cuda_sim PROPERTIES
  ENABLE_EXPORTS ON RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
gtest_discover_tests(test_cuda_sim DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES
  PROPERTIES LABELS cuda-sim TIMEOUT 300)

# Not every machine has protection keys, so the slower way to hide device memory is tested too.
add_test(NAME cuda_sim.without_protection_keys COMMAND test_cuda_sim)
set_tests_properties(cuda_sim.without_protection_keys PROPERTIES
  LABELS cuda-sim TIMEOUT 300 ENVIRONMENT CUDA_SIM_NO_PKEYS=1)
