#pragma once

#include <algorithm>
#include <deque>
#include <memory>
#include <vector>

#include "shardgrad/distributed/strategies/fsdp/unit.h"

namespace shardgrad::detail {

/// The reduce-scatters of a backward pass. One unit's reduce-scatter runs while backward computes
/// the next unit. Running more at once would only keep more whole gradients in memory.
class UnitReductions {
 public:
  UnitReductions(dist::ProcessGroup group, std::shared_ptr<const nn::CallSettings> settings)
      : group_(std::move(group)), settings_(std::move(settings)) {}

  void start(Unit& unit) {
    finish_running();
    unit.for_buffers(&FlatParameters::start_reduce);
    running_ = &unit;
  }

  /// Makes `finish` do its work even if this pass starts no reduction.
  void insist() { must_finish_ = true; }

  /// Finishes all reductions, and returns the parameters that backward reached on any rank.
  std::vector<Tensor> finish(std::deque<Unit>& units) {
    if (!std::exchange(must_finish_, false) && running_ == nullptr) return {};
    std::vector<bool> reached;
    for (Unit& unit : units) {
      if (std::ranges::any_of(unit.buffers, &FlatParameters::has_unreduced_gradients))
        start(unit);  // only earlier microbatches reached it
      for (const FlatParameters& buffer : unit.buffers) buffer.report_usage(reached);
    }
    UsageVote vote(group_, std::move(reached));
    finish_running();

    std::vector<Tensor> used;
    std::size_t first = 0;
    for (Unit& unit : units) {
      for (FlatParameters& buffer : unit.buffers) {
        if (settings_->sync) buffer.start_sync();
        buffer.finish_sync();
        first = buffer.settle_usage(vote, first, used);
        if (settings_->sync) buffer.expect_update();
      }
    }
    return used;
  }

  /// Cleans up after a backward pass that threw.
  void abandon(std::deque<Unit>& units) {
    running_ = nullptr;
    must_finish_ = false;
    for (Unit& unit : units) unit.for_buffers(&FlatParameters::abandon_gradients);
  }

 private:
  void finish_running() {
    if (running_ == nullptr) return;
    running_->for_buffers(&FlatParameters::finish_reduce);
    if (settings_->sync) running_->for_buffers(&FlatParameters::start_sync);
    running_->for_buffers(&FlatParameters::start_downloads);
    running_ = nullptr;
  }

  dist::ProcessGroup group_;
  std::shared_ptr<const nn::CallSettings> settings_;
  Unit* running_ = nullptr;
  bool must_finish_ = false;
};

}  // namespace shardgrad::detail
