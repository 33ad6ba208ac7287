#include "shardgrad/distributed/data/sampler.h"

#include <bit>
#include <cmath>
#include <numeric>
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

std::vector<double> cumulative_chances(std::vector<double> weights, std::int64_t size) {
  check(std::ssize(weights) == size,
        "DistributedSampler: expected a weight for each of the {} samples, got {}", size,
        weights.size());
  for (const double weight : weights)
    check(weight >= 0, "DistributedSampler: a weight cannot be negative or NaN, got {}", weight);
  std::partial_sum(weights.begin(), weights.end(), weights.begin());
  const double total = weights.back();
  check(total > 0 && std::isfinite(total),
        "DistributedSampler: the weights' sum must be positive and finite, got {}", total);
  for (double& sum : weights) sum /= total;
  return weights;
}

}  // namespace

DistributedSampler::DistributedSampler(std::int64_t size, const ProcessGroup& group,
                                       DistributedSamplerOptions options)
    : size_(size), options_(std::move(options)), rank_(group.rank()), ranks_(group.size()) {
  check(size >= 0, "DistributedSampler: the size cannot be negative, got {}", size);
  if (!options_.weights.empty())
    cumulative_ = std::make_shared<const std::vector<double>>(
        cumulative_chances(std::exchange(options_.weights, {}), size));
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
  const std::int64_t place = position % size_;
  const std::uint64_t key = detail::derive_key(options_.seed, epoch_ + position / size_);
  if (!cumulative_) return options_.shuffle ? shuffled_index(place, size_, key) : place;
  // A draw depends only on its place, so any rank can make it, and a resumed run makes the same.
  const double below_one = static_cast<double>(detail::derive_key(key, place) >> 11U) * 0x1p-53;
  return std::ranges::upper_bound(*cumulative_, below_one) - cumulative_->begin();
}

GlobalCount count_over_ranks(std::int64_t own, const ProcessGroup& group) {
  check(own >= 0, "count_over_ranks: the count cannot be negative, got {}", own);
  const Tensor total = tensor(own);
  group.all_reduce_async(total, ReduceOp::sum, "count_over_ranks").wait();
  return {total.item<std::int64_t>(), group.size()};
}

}  // namespace shardgrad::dist
