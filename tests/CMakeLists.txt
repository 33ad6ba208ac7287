shardgrad_require(GTest "libgtest-dev and libgmock-dev" CONFIG)
include(GoogleTest)

add_library(test_support STATIC support/checks.cpp support/gpt_runs.cpp support/process.cpp
  $<TARGET_OBJECTS:shardgrad_testing_objects>)
target_include_directories(test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(test_support PUBLIC
  shardgrad_headers fmt::fmt nlohmann_json::nlohmann_json GTest::gmock)
target_compile_definitions(test_support PUBLIC SHARDGRAD_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_compile_definitions(test_support PUBLIC
  SHARDGRAD_PROGRAM_DIR="${CMAKE_RUNTIME_OUTPUT_DIRECTORY}"
  SHARDGRAD_MPIEXEC="$<$<BOOL:${MPI_CXX_FOUND}>:${MPIEXEC_EXECUTABLE}>")
target_compile_options(test_support PRIVATE -O0)
shardgrad_precompile(test_support
  <gmock/gmock.h> <gtest/gtest.h> <nlohmann/json.hpp> <shardgrad/shardgrad.h> <fmt/core.h>)

# Idle threads sleep, so that tests running side by side do not spin against each other.
function(shardgrad_test_program name objects library label prefix)
  add_executable(${name})
  target_link_libraries(${name} PRIVATE ${objects} test_support ${library} GTest::gtest_main)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  if(prefix)  # CMake 3.31 warns of an empty one
    set(prefix TEST_PREFIX ${prefix})
  endif()
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES ${prefix}
    TEST_FILTER "-*.DISABLED_*"
    PROPERTIES LABELS ${label} TIMEOUT 600 ENVIRONMENT OMP_WAIT_POLICY=passive)
endfunction()

# One program for each folder. Tests are compiled without optimisation, which is quicker overall.
function(shardgrad_test_folder folder)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp ${folder}/rows/*.cpp)
  add_library(${folder}_tests OBJECT ${sources})
  target_link_libraries(${folder}_tests PUBLIC test_support)
  target_compile_options(${folder}_tests PRIVATE -O0)
  shardgrad_precompile(${folder}_tests REUSE_FROM test_support)
  shardgrad_test_program(test_${folder} ${folder}_tests shardgrad ${folder} "")
endfunction()

foreach(folder IN LISTS SHARDGRAD_FOLDERS ITEMS ops kit)
  if(folder STREQUAL kernels)  # they are tested through the ops
    continue()
  endif()
  shardgrad_test_folder(${folder})
endforeach()

if(SHARDGRAD_BUILD_PROGRAMS)
  shardgrad_test_folder(programs)
  add_dependencies(test_programs train_gpt train_mlp train_cnn train_transformer generate bench
    shardgrad_command)
  add_dependencies(test_distributed shardgrad_command)
  target_link_libraries(programs_tests PUBLIC ZLIB::ZLIB)

  shardgrad_test_folder(text)
  target_link_libraries(text_tests PUBLIC sample_support)
  target_link_libraries(test_text PRIVATE sample_support shardgrad)
  add_dependencies(test_text tokenize)
endif()

set_property(SOURCE core/layering_test.cpp PROPERTY COMPILE_DEFINITIONS
  SHARDGRAD_UMBRELLA_HEADER="${PROJECT_BINARY_DIR}/include/shardgrad/shardgrad.h")

if(SHARDGRAD_BUILD_PROGRAMS AND NOT SHARDGRAD_SANITIZE)
  add_test(NAME Installed.BuildsTheStarterProject COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/installed.sh
    ${PROJECT_BINARY_DIR} ${CMAKE_CXX_COMPILER} ${CMAKE_GENERATOR})
  add_test(NAME Installed.BuildsAnOwnKernel COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/own_kernel.sh
    ${PROJECT_BINARY_DIR} ${CMAKE_CXX_COMPILER} ${CMAKE_GENERATOR})
endif()

# The simulator: the same host objects, and the same .cu files compiled for the CPU.
if(SHARDGRAD_WITH_CUDA)
  add_subdirectory(cuda_sim)
  add_library(shardgrad_sim STATIC)
  cuda_sim_kernels(shardgrad_sim ${SHARDGRAD_CUDA_KERNELS})
  target_link_libraries(shardgrad_sim PUBLIC shardgrad_headers PRIVATE shardgrad_host fmt::fmt)
  # As objects, and exported: the stand-ins are looked up at run time, like the real libraries.
  add_library(simulated INTERFACE)
  target_link_libraries(simulated INTERFACE shardgrad_sim cuda_sim $<TARGET_OBJECTS:cuda_sim>)
  target_link_options(simulated INTERFACE -rdynamic)

  shardgrad_test_program(sim_ops ops_tests simulated cuda-sim sim.)

  set(own_kernel ${PROJECT_SOURCE_DIR}/samples/own_kernel)
  add_library(own_kernel_tests OBJECT ${own_kernel}/decay.cpp ${own_kernel}/decay_test.cpp)
  cuda_sim_kernels(own_kernel_tests ${own_kernel}/scan.cu)
  target_link_libraries(own_kernel_tests PRIVATE test_support)
  target_compile_definitions(own_kernel_tests PRIVATE DECAY_WITH_CUDA)
  target_compile_options(own_kernel_tests PRIVATE -O0)
  shardgrad_test_program(sim_own_kernel own_kernel_tests simulated cuda-sim sim.)

  # tests/cuda runs on a real card, where there is one, and on the simulator.
  if(SHARDGRAD_BUILD_PROGRAMS)
    shardgrad_test_folder(cuda)
    shardgrad_test_program(sim_cuda cuda_tests simulated cuda-sim sim.)
    target_sources(sim_cuda PRIVATE
      cuda/simulated/cards_test.cpp cuda/simulated/ordering_test.cpp cuda/simulated/step_test.cpp)
    target_compile_options(sim_cuda PRIVATE -O0)
    target_link_libraries(sim_cuda PRIVATE sample_support simulated)
    foreach(program train_gpt generate)
      add_executable(sim_${program})
      target_link_libraries(sim_${program} PRIVATE ${program}_main sample_support simulated)
      set_target_properties(sim_${program} PROPERTIES OUTPUT_NAME ${program})
      add_dependencies(sim_cuda sim_${program})
    endforeach()
    set_target_properties(sim_train_gpt sim_generate sim_cuda PROPERTIES
      RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/sim)
    add_dependencies(test_cuda train_gpt generate shardgrad_command)
  endif()
endif()

if(SHARDGRAD_BUILD_PROGRAMS)
  add_subdirectory(cluster)
  add_subdirectory(course)
endif()
add_subdirectory(docs)
