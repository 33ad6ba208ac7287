foreach(program bench bench_layouts)
  add_executable(${program} ${program}.cpp)
  target_link_libraries(${program} PRIVATE sample_support shardgrad)
endforeach()

file(GLOB command_sources CONFIGURE_DEPENDS shardgrad/*.cpp)
add_executable(shardgrad_command ${command_sources})
set_target_properties(shardgrad_command PROPERTIES OUTPUT_NAME shardgrad)
target_link_libraries(shardgrad_command PRIVATE sample_support shardgrad nlohmann_json::nlohmann_json)
