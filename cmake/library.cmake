# The library: six folders, each of which includes only from those before it.
set(SHARDGRAD_FOLDERS core kernels autograd nn optim distributed)

# What users can include. Every other header is internal.
file(GLOB SHARDGRAD_PUBLIC_HEADERS CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}
  autograd/*.h autograd/ops/*.h nn/*.h optim/*.h distributed/training/*.h)
list(REMOVE_ITEM SHARDGRAD_PUBLIC_HEADERS
  autograd/anomaly.h autograd/kept_results.h autograd/leaf.h autograd/node.h autograd/partial_sums.h
  autograd/placement.h autograd/tensor_impl.h autograd/workers.h
  autograd/class_losses.h autograd/ops/support.h
  optim/gradients.h optim/offload.h optim/state_reader.h optim/whole_matrices.h
  distributed/training/choices.h distributed/training/rates.h distributed/training/reporter.h
  distributed/training/review.h distributed/training/memory_check.h distributed/training/records.h
  distributed/training/exact.h distributed/training/saver.h distributed/training/time_limit.h)
list(PREPEND SHARDGRAD_PUBLIC_HEADERS
  core/cuda.h core/device.h core/dtype.h core/error.h core/file.h core/json.h core/memory.h
  core/scalar.h core/scoped.h core/shape.h core/trace.h
  kernels/threads.h
  distributed/data/dataset.h distributed/data/loader.h distributed/data/sampler.h
  distributed/state/checkpoint.h distributed/state/hash.h)

# These are public too, and can also be included without their folder: "shardgrad/distributed/ddp.h".
set(SHARDGRAD_SHORT_HEADERS
  groups/differentiable.h groups/mesh.h groups/process_group.h
  launching/run.h
  strategies/data_parallel/data_parallel.h strategies/ddp.h strategies/fsdp/fsdp.h
  strategies/parallel.h strategies/pipeline/pipeline.h strategies/tensor_parallel/tensor_parallel.h
  state/checkpointer.h state/trace.h)

# Includes read "shardgrad/core/shape.h" in the source tree, as they do once installed.
set(include_root ${PROJECT_BINARY_DIR}/include)
set(short_root ${PROJECT_BINARY_DIR}/short_include)
file(MAKE_DIRECTORY ${include_root}/shardgrad)
set(sources "")
foreach(folder IN LISTS SHARDGRAD_FOLDERS)
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${folder} ${include_root}/shardgrad/${folder} SYMBOLIC)
  file(GLOB_RECURSE folder_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${folder}/*.cpp)
  list(APPEND sources ${folder_sources})
endforeach()
foreach(header IN LISTS SHARDGRAD_SHORT_HEADERS)
  list(APPEND SHARDGRAD_PUBLIC_HEADERS distributed/${header})
  cmake_path(GET header FILENAME name)
  file(CONFIGURE OUTPUT ${short_root}/shardgrad/distributed/${name} CONTENT
       "#pragma once\n\n#include \"shardgrad/distributed/${header}\"\n")
endforeach()

list(TRANSFORM SHARDGRAD_PUBLIC_HEADERS REPLACE "(.+)" "#include \"shardgrad/\\1\"\n"
     OUTPUT_VARIABLE includes)
string(JOIN "" includes ${includes})
file(CONFIGURE OUTPUT ${include_root}/shardgrad/shardgrad.h CONTENT 
     "#pragma once\n\n#define SHARDGRAD_VERSION \"${PROJECT_VERSION}\"\n\n${includes}")

add_library(shardgrad_headers INTERFACE)
target_compile_features(shardgrad_headers INTERFACE cxx_std_20)
target_include_directories(shardgrad_headers INTERFACE
  $<BUILD_INTERFACE:${include_root}> $<BUILD_INTERFACE:${short_root}>)

# All host code. The simulator in tests/ links the same objects to kernels of its own making.
if(NOT SHARDGRAD_WITH_CUDA)
  list(FILTER sources EXCLUDE REGEX "/(core|kernels|groups)/cuda/[^/]+$")
endif()
add_library(shardgrad_host OBJECT)
set(SHARDGRAD_LINKED fmt::fmt shardgrad::dnnl shardgrad::zstd ZLIB::ZLIB OpenMP::OpenMP_CXX
  Threads::Threads ${CMAKE_DL_LIBS})
if(mpi IN_LIST SHARDGRAD_BACKENDS)
  list(APPEND SHARDGRAD_LINKED MPI::MPI_CXX)
  target_compile_definitions(shardgrad_host PRIVATE SHARDGRAD_WITH_MPI)
endif()
if(gloo IN_LIST SHARDGRAD_BACKENDS)
  list(APPEND SHARDGRAD_LINKED shardgrad::gloo)
  target_compile_definitions(shardgrad_host PRIVATE SHARDGRAD_WITH_GLOO)
endif()
target_link_libraries(shardgrad_host
  PUBLIC shardgrad_headers PRIVATE ${SHARDGRAD_LINKED} nlohmann_json::nlohmann_json CLI11::CLI11)
shardgrad_precompile(shardgrad_host <fmt/core.h> <algorithm> <chrono> <cmath> <filesystem>
  <functional> <future> <map> <memory> <optional> <set> <span> <thread> <variant> <vector>)

add_library(shardgrad STATIC $<TARGET_OBJECTS:shardgrad_host>)
add_library(shardgrad::shardgrad ALIAS shardgrad)
target_compile_features(shardgrad PUBLIC cxx_std_20)
target_link_libraries(shardgrad PUBLIC $<BUILD_INTERFACE:shardgrad_headers>
  PRIVATE ${SHARDGRAD_LINKED})

if(SHARDGRAD_WITH_CUDA)
  # Internal headers depend on it, so tests that include them must agree.
  target_compile_definitions(shardgrad_headers INTERFACE SHARDGRAD_WITH_CUDA)
  target_include_directories(shardgrad_host SYSTEM PRIVATE
    ${CUDAToolkit_INCLUDE_DIRS} ${NCCL_INCLUDE_DIR})
  set_property(SOURCE ${PROJECT_SOURCE_DIR}/core/cuda/vendor_library.cpp PROPERTY
    COMPILE_DEFINITIONS SHARDGRAD_CUDA_LIBRARY_DIR="${CUDAToolkit_LIBRARY_DIR}")

  file(GLOB SHARDGRAD_CUDA_KERNELS CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/kernels/cuda/*.cu)
  target_sources(shardgrad PRIVATE ${SHARDGRAD_CUDA_KERNELS})
  target_compile_options(shardgrad PRIVATE --expt-relaxed-constexpr -Xptxas=--warn-on-spills)
  target_link_libraries(shardgrad PRIVATE CUDA::cudart_static)
endif()

# Adds those of the remaining sources whose path in the project starts with `pattern`.
function(take_sources pattern)
  set(taken "")
  foreach(source IN LISTS sources)
    cmake_path(RELATIVE_PATH source BASE_DIRECTORY ${PROJECT_SOURCE_DIR} OUTPUT_VARIABLE name)
    if(name MATCHES "^(${pattern})")
      list(APPEND taken ${source})
    endif()
  endforeach()
  list(REMOVE_ITEM sources ${taken})
  set(sources ${sources} PARENT_SCOPE)
  shardgrad_add_sources(shardgrad_host SOURCES ${taken} ${ARGN})
endfunction()

# Kernels are optimised in every build type. They ignore errno and floating-point traps, which
# lets square roots and selects vectorise and changes no result; integer overflow wraps.
set(kernel_optimisation -O3)
if(SHARDGRAD_SANITIZE)
  set(kernel_optimisation -O1)
endif()
list(APPEND kernel_optimisation -fno-math-errno -fno-trapping-math -fwrapv)
# Which elements fall in a vector loop's tail depends on the shards. A compiler may fuse other
# multiplications and additions there than in the loop's body, so in Adam it fuses none.
take_sources(kernels/cpu/adam BATCH 1 NO_PRECOMPILED_HEADERS
  OPTIONS ${kernel_optimisation} -ffp-contract=off)
set_property(SOURCE ${PROJECT_SOURCE_DIR}/kernels/cuda/multi_tensor.cu PROPERTY COMPILE_OPTIONS
  --fmad=false)
take_sources(kernels/cpu/ BATCH 4 NO_PRECOMPILED_HEADERS
  OPTIONS ${kernel_optimisation} -ffp-contract=fast)
# Only this file depends on the MPI, so that a test can link another in its place.
take_sources(distributed/transport/mpi BATCH 1)
# Flags are parsed once, and CLI11 is slow to optimise.
take_sources(distributed/training/command_line BATCH 1
  OPTIONS ${SHARDGRAD_LIGHT_OPTIMISATION} $<$<CONFIG:Release>:-Og>)
take_sources("core/(json|safetensors)|nn|optim|distributed/(launching|data|strategies|state|training)"
  BATCH 12 OPTIONS ${SHARDGRAD_LIGHT_OPTIMISATION})
take_sources("core|kernels|autograd|distributed" BATCH 12)
