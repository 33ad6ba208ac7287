# The library with its public headers and its CMake package, and an archive of them: `cpack`.

include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

# `./run course` installs this component alone, so that it need not build the programs.
set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME library)
install(TARGETS shardgrad shardgrad_testing EXPORT shardgrad
        INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(FILES ${PROJECT_BINARY_DIR}/include/shardgrad/shardgrad.h
        DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/shardgrad)
install(DIRECTORY ${short_root}/ DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
foreach(header IN LISTS SHARDGRAD_PUBLIC_HEADERS)
  cmake_path(GET header PARENT_PATH folder)
  install(FILES ${header} DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/shardgrad/${folder})
endforeach()
install(FILES ${kit_folder}/testing.h DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/shardgrad)
install(FILES ${kit_folder}/close.h ${kit_folder}/layouts.h ${kit_folder}/ops.h
        DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/shardgrad/testing)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/shardgrad)
install(EXPORT shardgrad NAMESPACE shardgrad:: FILE targets.cmake DESTINATION ${package_folder})
configure_file(cmake/shardgrad-config.cmake.in package/shardgrad-config.cmake @ONLY)
# Every release keeps working with what was written for an earlier one.
write_basic_package_version_file(package/shardgrad-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(DIRECTORY ${PROJECT_BINARY_DIR}/package/ DESTINATION ${package_folder})
install(FILES cmake/find.cmake DESTINATION ${package_folder})
set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME programs)

set(CPACK_GENERATOR TGZ)
set(CPACK_SOURCE_GENERATOR "")
set(CPACK_PACKAGE_DIRECTORY ${PROJECT_BINARY_DIR})
include(CPack)
