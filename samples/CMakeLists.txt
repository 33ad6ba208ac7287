shardgrad_require(CLI11 libcli11-dev)

# What the trainers and the benchmark share. It uses the library's public API only.
file(GLOB shared_sources CONFIGURE_DEPENDS */*.cpp)
add_library(sample_support STATIC ${shared_sources})
target_include_directories(sample_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(sample_support
  PUBLIC shardgrad_headers fmt::fmt
  PRIVATE CLI11::CLI11 nlohmann_json::nlohmann_json ZLIB::ZLIB)

foreach(program train_gpt train_mlp train_transformer)
  add_library(${program}_main OBJECT ${program}.cpp)  # the tests link it to the simulator too
  target_link_libraries(${program}_main PUBLIC sample_support)
  add_executable(${program})
  target_link_libraries(${program} PRIVATE ${program}_main sample_support shardgrad)
endforeach()
