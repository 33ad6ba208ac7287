#pragma once

#include <shardgrad/shardgrad.h>
#include <shardgrad/testing/ops.h>

namespace op_tests {

/// Every device that the ops are tested on. The first is the CPU.
using shardgrad::testing::devices;

}  // namespace op_tests
