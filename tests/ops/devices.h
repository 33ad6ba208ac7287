#pragma once

#include <shardgrad/shardgrad.h>

#include <vector>

namespace op_tests {

/// Every device that the ops are tested on. The first is the CPU.
inline std::vector<shardgrad::Device> devices() {
  if (shardgrad::cuda::is_available()) return {shardgrad::cpu, shardgrad::cuda::device()};
  return {shardgrad::cpu, shardgrad::Device::parse("cpu:1")};
}

}  // namespace op_tests
