shardgrad_find_library(pcre2-8 pcre2.h libpcre2-dev REQUIRED)
shardgrad_find_library(utf8proc utf8proc.h libutf8proc-dev REQUIRED)

# What the programs share. It uses the library's public API only.
file(GLOB shared_sources CONFIGURE_DEPENDS
  hugging_face/*.cpp images/*.cpp models/*.cpp text/*.cpp training/*.cpp)
add_library(sample_support STATIC)
# These see every byte of a text, and are worth optimising fully.
set(encoding_sources added_tokens.cpp byte_pairs.cpp encoder.cpp split_pattern.cpp unicode.cpp)
list(TRANSFORM encoding_sources PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/text/)
list(REMOVE_ITEM shared_sources ${encoding_sources})
shardgrad_add_sources(sample_support SOURCES ${encoding_sources} BATCH 12)
shardgrad_add_sources(sample_support SOURCES ${shared_sources} BATCH 12
  OPTIONS ${SHARDGRAD_LIGHT_OPTIMISATION})
target_include_directories(sample_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(sample_support
  PUBLIC shardgrad_headers fmt::fmt nlohmann_json::nlohmann_json
  PRIVATE ZLIB::ZLIB shardgrad::pcre2-8 shardgrad::utf8proc)
shardgrad_precompile(sample_support <shardgrad/shardgrad.h> <fmt/core.h> <chrono> <fstream>)

file(GLOB programs CONFIGURE_DEPENDS *.cpp)
foreach(source IN LISTS programs)
  cmake_path(GET source STEM program)
  add_library(${program}_main OBJECT ${source})  # the tests link it to the simulator too
  target_link_libraries(${program}_main PUBLIC sample_support)
  shardgrad_precompile(${program}_main REUSE_FROM sample_support)
  add_executable(${program})
  target_link_libraries(${program} PRIVATE ${program}_main sample_support shardgrad)
  install(TARGETS ${program})
endforeach()

add_subdirectory(lessons)
