#!/usr/bin/env bash
# Unpacks the build's archive outside the checkout, and builds and runs the starter project against it.
set -euo pipefail
build=$1 compiler=$2 generator=$3
source=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cd "$(mktemp -d -t 'shardgrad installed.XXXXXX')"
trap 'rm -rf "$PWD"' EXIT

cpack --config "$build/CPackConfig.cmake" -B "$PWD"
mkdir prefix
tar -xzf shardgrad-*.tar.gz -C prefix --strip-components 1
[[ $(ls prefix/include) == shardgrad ]]
prefix/bin/shardgrad info
prefix/bin/train_gpt --data "$source/README.md" --device cpu --layers 1 --steps 2 --sample 0 | grep 'step 2/2'

cp -r "$source/samples/starter" .
cmake -S starter -B built -G "$generator" -DCMAKE_PREFIX_PATH="$PWD/prefix" -DCMAKE_CXX_COMPILER="$compiler"
cmake --build built
SHARDGRAD_RANKS=2 built/starter | tee /dev/stderr | grep -E '^loss 0\.00[0-9]* on 2 ranks$'
