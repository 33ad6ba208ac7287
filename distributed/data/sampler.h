#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "shardgrad/distributed/groups/process_group.h"

namespace shardgrad::dist {

/// How a `DistributedSampler` orders the samples.
struct DistributedSamplerOptions {
  /// A new random order in each epoch. If false, the samples come in the order of their indices.
  bool shuffle = true;
  /// With the epoch, it decides the order. Every rank must give the same one.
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

  /// Chooses the epoch whose order is given; at first it is 0. Without this call, the order
  /// repeats.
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
  std::int64_t total;  ///< the sum of the ranks' counts
  int ranks;           ///< the size of the group

  /// The factor for a mean loss over `count` of the items: ranks * count / total. The weighted
  /// losses, summed over microbatches and averaged over the ranks, are then the mean over all
  /// items.
  double weight(std::int64_t count) const {
    return total == 0 ? 0 : static_cast<double>(ranks * count) / static_cast<double>(total);
  }
};

/// A collective. `own` counts this rank's items in all of a step's microbatches.
GlobalCount count_over_ranks(std::int64_t own, const ProcessGroup& group);

}  // namespace shardgrad::dist
