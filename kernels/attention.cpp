#include <algorithm>
#include <vector>

#include "shardgrad/kernels/kernels.h"

namespace shardgrad::kernels {

std::int64_t AttentionProblem::packing() const {
  for (const Array* other : {&key, &value}) {
    if (&other->storage() != &query.storage() || other->shape() != query.shape() ||
        other->strides() != query.strides())
      return 0;
  }
  const std::int64_t apart = key.offset() - query.offset();
  if (query.numel() == 0 || value.offset() - key.offset() != apart) return 0;

  std::vector<std::pair<std::int64_t, std::int64_t>> sizes_by_stride{{apart, 3}};
  for (std::int64_t dim = 0; dim < query.dim(); ++dim) {
    if (query.size(dim) > 1) sizes_by_stride.emplace_back(query.stride(dim), query.size(dim));
  }
  std::ranges::sort(sizes_by_stride);
  std::int64_t covered = 1;
  for (const auto& [stride, size] : sizes_by_stride) {
    if (stride != covered) return 0;
    covered *= size;
  }
  return apart;
}

}  // namespace shardgrad::kernels
