#pragma once

#include "shardgrad/kernels/cuda/elements.cuh"

namespace shardgrad::kernels::cuda {

/// A key, and where in its list it stood. No two are equal, so equal keys keep their order.
struct alignas(16) Ranked {
  std::uint64_t key;
  std::int64_t place;

  SHARDGRAD_INLINE bool operator<(const Ranked& other) const {
    return key < other.key || (key == other.key && place < other.place);
  }
};

/// Equally long lists of `Ranked` on the card, one after another. They start uninitialised.
class RankedLists {
 public:
  RankedLists(std::int64_t lists, std::int64_t length, Device device)
      : memory_({lists, length, sizeof(Ranked)}, uint8, device) {}

  Ranked* data() const { return elements_of(memory_).as<Ranked>(); }
  /// Sorts each list, which may change `data()`.
  void sort(Gpu& gpu);

 private:
  Array memory_;
};

}  // namespace shardgrad::kernels::cuda
