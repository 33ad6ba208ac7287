add_executable(bench bench.cpp)
target_link_libraries(bench PRIVATE sample_support shardgrad)
