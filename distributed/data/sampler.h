#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "shardgrad/distributed/groups/process_group.h"

namespace shardgrad::dist {

struct DistributedSamplerOptions {
  bool shuffle = true;
  std::uint64_t seed = 0;
  /// Drops the last few samples, so that all ranks get equally many.
  bool drop_last = false;
  /// One for each sample. Every place in the order is then a draw with replacement, in which a
  /// sample's chance is in proportion to its weight.
  std::vector<double> weights;
};

/// The order of a dataset's samples in an epoch, which is the same on every rank. `DataLoader` has
/// one inside; use it directly to make batches yourself.
class DistributedSampler {
 public:
  DistributedSampler(std::int64_t size, const ProcessGroup& group,
                     DistributedSamplerOptions options = {});

  void set_epoch(std::int64_t epoch);
  /// This rank's samples: every Nth of the order. None is repeated to even out the ranks.
  std::vector<std::int64_t> indices() const;
  /// The sample at a place in the order. Places beyond its end are in the epochs that follow.
  std::int64_t operator[](std::int64_t position) const;

 private:
  std::int64_t size_;
  DistributedSamplerOptions options_;
  /// For each sample, the chance of it or an earlier one; null without weights.
  std::shared_ptr<const std::vector<double>> cumulative_;
  int rank_;
  int ranks_;
  std::int64_t epoch_ = 0;
};

/// A count of samples or tokens over all ranks.
struct GlobalCount {
  std::int64_t total;
  int ranks;

  /// Multiply a mean loss over `count` of the items by it, and the sum over microbatches, averaged
  /// over the ranks, is the mean over all items.
  double weight(std::int64_t count) const {
    return total == 0 ? 0 : static_cast<double>(ranks * count) / static_cast<double>(total);
  }
};

/// A collective. `own` counts this rank's items in all of a step's microbatches.
GlobalCount count_over_ranks(std::int64_t own, const ProcessGroup& group);

}  // namespace shardgrad::dist
