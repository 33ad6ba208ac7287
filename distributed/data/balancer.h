#pragma once

#include <vector>

#include "shardgrad/distributed/data/share.h"
#include "shardgrad/distributed/groups/communicator.h"

namespace shardgrad::detail {

/// Divides batches in proportion to the ranks' speeds. All ranks hold the same estimates, so they
/// all divide alike.
class Balancer {
 public:
  explicit Balancer(dist::ProcessGroup group) : group_(std::move(group)), speeds_(group_.size()) {}

  /// This rank's share of `total` samples. Shares are equal until every rank has been measured.
  /// After that each rank gets at least one sample, so that its speed can still be measured.
  Share share_of(std::int64_t total) const;

  void begin_step();
  /// A collective. The time since `begin_step` counts, less that spent waiting for other ranks.
  void end_step(std::int64_t samples);

 private:
  dist::ProcessGroup group_;
  std::vector<double> speeds_;  // in samples per second
  Clock::time_point began_;
  std::chrono::duration<double> waited_before_{};
};

}  // namespace shardgrad::detail
