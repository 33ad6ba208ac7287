# The test kit, shardgrad::testing. It is compiled without GoogleTest, which only its header
# <shardgrad/testing.h> includes, so neither building nor finding the package needs that.

set(kit_folder ${PROJECT_SOURCE_DIR}/tools/testing)
file(CREATE_LINK ${kit_folder} ${include_root}/shardgrad/testing SYMBOLIC)
file(CREATE_LINK ${kit_folder}/testing.h ${include_root}/shardgrad/testing.h SYMBOLIC)

# As objects first, because the tests also link them to the simulator.
file(GLOB kit_sources CONFIGURE_DEPENDS ${kit_folder}/*.cpp)
add_library(shardgrad_testing_objects OBJECT EXCLUDE_FROM_ALL ${kit_sources})
target_link_libraries(shardgrad_testing_objects PRIVATE shardgrad_headers fmt::fmt)

add_library(shardgrad_testing STATIC $<TARGET_OBJECTS:shardgrad_testing_objects>)
add_library(shardgrad::testing ALIAS shardgrad_testing)
target_link_libraries(shardgrad_testing PUBLIC shardgrad PRIVATE fmt::fmt)
set_target_properties(shardgrad_testing PROPERTIES
  EXPORT_NAME testing EXCLUDE_FROM_ALL $<NOT:$<BOOL:${PROJECT_IS_TOP_LEVEL}>>)
