function(shardgrad_missing name debian_name)
  message(FATAL_ERROR "shardgrad needs ${name} (${debian_name} on Debian and Ubuntu). "
                      "./run build installs everything there.")
endfunction()

# Finds a package, or stops and says what to install.
macro(shardgrad_require package debian_name)
  find_package(${package} QUIET ${ARGN})
  if(NOT ${package}_FOUND)
    shardgrad_missing(${package} "${debian_name}")
  endif()
endmacro()

# Makes the target shardgrad::NAME from a header and a library. It is for those whose CMake packages
# are missing, or ask for more than we use, as Debian's oneDNN does for OpenCL. Unless `need` is
# AUTO, it stops if they are not there.
function(shardgrad_find_library name header debian_name need)
  find_path(${name}_INCLUDE_DIR ${header})
  find_library(${name}_LIBRARY ${name})
  if(TARGET shardgrad::${name})
    return()
  elseif(${name}_INCLUDE_DIR AND ${name}_LIBRARY)
    add_library(shardgrad::${name} UNKNOWN IMPORTED GLOBAL)
    set_target_properties(shardgrad::${name} PROPERTIES
      IMPORTED_LOCATION ${${name}_LIBRARY} INTERFACE_INCLUDE_DIRECTORIES ${${name}_INCLUDE_DIR})
  elseif(NOT need STREQUAL AUTO)
    shardgrad_missing(${name} ${debian_name})
  endif()
endfunction()
