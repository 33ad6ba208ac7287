#!/usr/bin/env bash
# Installs the build outside the checkout, and builds and tests samples/own_kernel against it.
set -euo pipefail
build=$1 compiler=$2 generator=$3
source=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cd "$(mktemp -d -t shardgrad-own-kernel.XXXXXX)"
trap 'rm -rf "$PWD"' EXIT

cmake --install "$build" --prefix "$PWD/prefix" >/dev/null
configure=(cmake -G "$generator" -DCMAKE_PREFIX_PATH="$PWD/prefix" -DCMAKE_CXX_COMPILER="$compiler")

# A project that does not test needs no GoogleTest.
mkdir plain
printf '%s\n' 'cmake_minimum_required(VERSION 3.22)' 'project(plain CXX)' \
  'find_package(shardgrad REQUIRED)' 'add_executable(plain plain.cpp)' \
  'target_link_libraries(plain shardgrad::shardgrad)' >plain/CMakeLists.txt
touch plain/plain.cpp
"${configure[@]}" -S plain -B plain/built -DCMAKE_DISABLE_FIND_PACKAGE_GTest=ON --no-warn-unused-cli

cp -r "$source/samples/own_kernel" .
"${configure[@]}" -S own_kernel -B built
cmake --build built
ctest --test-dir built --output-on-failure --no-tests=error
