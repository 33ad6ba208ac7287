# What tools/cluster-check starts.
add_custom_target(cluster_programs)
add_dependencies(cluster_programs train_gpt shardgrad_command)
if(TARGET sim_train_gpt)
  add_dependencies(cluster_programs sim_train_gpt)
endif()

# Programs on MPICH, without a second build: their own mpi.cpp takes the place of the library's.
find_path(MPICH_INCLUDE_DIR mpich/mpi.h)
find_library(MPICH_LIBRARY mpich)
if(MPICH_INCLUDE_DIR AND MPICH_LIBRARY)
  add_library(on_mpich OBJECT EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/distributed/transport/mpi.cpp)
  target_compile_definitions(on_mpich PRIVATE SHARDGRAD_WITH_MPI PUBLIC MPICH_SKIP_MPICXX)
  target_include_directories(on_mpich SYSTEM PUBLIC ${MPICH_INCLUDE_DIR}/mpich)
  target_link_libraries(on_mpich PUBLIC ${MPICH_LIBRARY} shardgrad OpenMP::OpenMP_CXX)
  target_link_options(on_mpich INTERFACE LINKER:--as-needed)

  add_executable(mpich_train_gpt EXCLUDE_FROM_ALL $<TARGET_OBJECTS:on_mpich>)
  target_link_libraries(mpich_train_gpt PRIVATE on_mpich train_gpt_main sample_support)
  add_executable(late_rank EXCLUDE_FROM_ALL late_rank.cpp)
  target_link_libraries(late_rank PRIVATE on_mpich)
  set_target_properties(mpich_train_gpt PROPERTIES OUTPUT_NAME train_gpt)
  set_target_properties(mpich_train_gpt late_rank PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/mpich)
  add_dependencies(cluster_programs mpich_train_gpt late_rank)
endif()
