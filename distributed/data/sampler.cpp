#include "shardgrad/distributed/data/sampler.h"

#include <bit>
#include <utility>

#include "shardgrad/autograd/ops/creation.h"
#include "shardgrad/core/check.h"
#include "shardgrad/core/philox.h"

namespace shardgrad::dist {

using detail::check;

namespace {

/// Element `position` of a random permutation of [0, size), without storing the permutation.
/// A Feistel network permutes the next power of four, and is repeated until it lands in range.
std::int64_t shuffled_index(std::int64_t position, std::int64_t size, std::uint64_t key) {
  const unsigned half_bits = std::bit_width(static_cast<std::uint64_t>(size)) / 2 + 1;
  const std::uint64_t mask = (std::uint64_t{1} << half_bits) - 1;
  auto index = static_cast<std::uint64_t>(position);
  do {
    std::uint64_t left = index >> half_bits;
    std::uint64_t right = index & mask;
    for (std::uint64_t round = 0; round < 8; ++round) {
      left = std::exchange(right, left ^ (detail::derive_key(key, right << 3U | round) & mask));
    }
    index = left << half_bits | right;
  } while (std::cmp_greater_equal(index, size));
  return static_cast<std::int64_t>(index);
}

}  // namespace

DistributedSampler::DistributedSampler(std::int64_t size, const ProcessGroup& group,
                                       DistributedSamplerOptions options)
    : size_(size), options_(options), rank_(group.rank()), ranks_(group.size()) {
  check(size >= 0, "DistributedSampler: the size cannot be negative, got {}", size);
}

void DistributedSampler::set_epoch(std::int64_t epoch) {
  check(epoch >= 0, "set_epoch: the epoch cannot be negative, got {}", epoch);
  epoch_ = epoch;
}

std::vector<std::int64_t> DistributedSampler::indices() const {
  std::vector<std::int64_t> own;
  const std::int64_t end = options_.drop_last ? size_ / ranks_ * ranks_ : size_;
  for (std::int64_t position = rank_; position < end; position += ranks_)
    own.push_back((*this)[position]);
  return own;
}

std::int64_t DistributedSampler::operator[](std::int64_t position) const {
  check(position >= 0 && size_ > 0, "DistributedSampler: there is no place {} among {} samples",
        position, size_);
  if (!options_.shuffle) return position % size_;
  return shuffled_index(position % size_, size_,
                        detail::derive_key(options_.seed, epoch_ + position / size_));
}

GlobalCount count_over_ranks(std::int64_t own, const ProcessGroup& group) {
  check(own >= 0, "count_over_ranks: the count cannot be negative, got {}", own);
  const Tensor total = tensor(own);
  group.all_reduce_async(total, ReduceOp::sum, "count_over_ranks").wait();
  return {total.item<std::int64_t>(), group.size()};
}

}  // namespace shardgrad::dist
