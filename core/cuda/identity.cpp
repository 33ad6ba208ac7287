#include "shardgrad/core/cuda/identity.h"

#include <bit>

#include "shardgrad/core/cuda/runtime.h"

namespace shardgrad::detail {

CardIdentity identity_of_card(int index) {
  cudaDeviceProp properties{};
  check_cuda(cudaGetDeviceProperties(&properties, index), "cudaGetDeviceProperties");
  return std::bit_cast<CardIdentity>(properties.uuid);
}

}  // namespace shardgrad::detail
