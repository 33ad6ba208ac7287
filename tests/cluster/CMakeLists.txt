# What tools/cluster-check starts.
add_custom_target(cluster_programs)
add_dependencies(cluster_programs train_gpt shardgrad_command)
if(TARGET sim_train_gpt)
  add_dependencies(cluster_programs sim_train_gpt)
endif()

# train_gpt on MPICH, without a second build: its own mpi.cpp takes the place of the library's.
find_path(MPICH_INCLUDE_DIR mpich/mpi.h)
find_library(MPICH_LIBRARY mpich)
if(MPICH_INCLUDE_DIR AND MPICH_LIBRARY)
  add_executable(mpich_train_gpt EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/distributed/transport/mpi.cpp)
  target_compile_definitions(mpich_train_gpt PRIVATE SHARDGRAD_WITH_MPI MPICH_SKIP_MPICXX)
  target_include_directories(mpich_train_gpt SYSTEM PRIVATE ${MPICH_INCLUDE_DIR}/mpich)
  target_link_libraries(mpich_train_gpt PRIVATE
    ${MPICH_LIBRARY} train_gpt_main sample_support shardgrad OpenMP::OpenMP_CXX)
  target_link_options(mpich_train_gpt PRIVATE LINKER:--as-needed)
  set_target_properties(mpich_train_gpt PROPERTIES
    OUTPUT_NAME train_gpt RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/mpich)
  add_dependencies(cluster_programs mpich_train_gpt)
endif()
