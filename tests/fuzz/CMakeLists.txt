# libFuzzer targets for the parsers; docs/testing.md has the commands.
foreach(parser safetensors manifest idx rendezvous)
  add_executable(fuzz_${parser} parsers.cpp)
  target_compile_definitions(fuzz_${parser} PRIVATE PARSER=${parser})
  target_link_libraries(fuzz_${parser} PRIVATE sample_support shardgrad)
  target_link_options(fuzz_${parser} PRIVATE -fsanitize=fuzzer)
endforeach()
