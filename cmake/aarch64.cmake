# A toolchain file for 64-bit Arm, with Debian's cross-compiler. tools/arm-check unpacks the
# libraries into arm-root/ in the build folder.
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++)

set(CMAKE_FIND_ROOT_PATH ${CMAKE_BINARY_DIR}/arm-root)
set(CMAKE_FIND_ROOT_PATH_MODE_PROGRAM NEVER)
set(CMAKE_FIND_ROOT_PATH_MODE_INCLUDE ONLY)
set(CMAKE_FIND_ROOT_PATH_MODE_PACKAGE ONLY)
set(CMAKE_FIND_ROOT_PATH_MODE_LIBRARY ONLY)
list(APPEND CMAKE_FIND_ROOT_PATH /usr/lib/gcc-cross /usr/aarch64-linux-gnu)  # for OpenMP

set(CMAKE_EXE_LINKER_FLAGS_INIT
  -Wl,-rpath-link,${CMAKE_BINARY_DIR}/arm-root/usr/lib/aarch64-linux-gnu)
