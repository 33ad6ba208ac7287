#pragma once

#include <algorithm>
#include <map>
#include <vector>

#include "shardgrad/distributed/strategies/fsdp/unit.h"

namespace shardgrad::detail {

/// Guesses which units run next, so that they can be prefetched. A forward is expected to repeat
/// the order of the last one, and a backward to reverse the order of its forward.
class UnitForecast {
 public:
  explicit UnitForecast(std::size_t depth) : depth_(depth) {}

  /// The units that should run next, the nearest first.
  const std::vector<Unit*>& expected() const { return expected_; }
  void expect(std::vector<Unit*> units) { expected_ = std::move(units); }
  /// The units whose forwards ended last, the latest first. If a unit's forward ends now, these are
  /// the units that backward will reach after it.
  const std::vector<Unit*>& last_finished() const { return last_finished_; }

  void forward_began(Unit& unit) {
    successors_[std::exchange(last_begun_, &unit)] = &unit;
    expected_.clear();
    for (Unit* next = successors_[&unit]; next != nullptr && expected_.size() < depth_;
         next = successors_[next])
      expected_.push_back(next);
  }

  void forward_needs_backward(Unit& unit) {
    last_finished_.insert(last_finished_.begin(), &unit);
    last_finished_.resize(std::min(last_finished_.size(), depth_));
  }

  void model_forward_ended() {
    successors_[last_begun_] = nullptr;
    expected_.clear();
  }

  /// Forgets the pass that was running, but keeps the order of the units that it has learnt.
  void restart() {
    last_begun_ = nullptr;
    expected_.clear();
    last_finished_.clear();
  }

 private:
  std::size_t depth_;
  std::map<const Unit*, Unit*> successors_;  // the unit whose forward began after each one's
  std::vector<Unit*> expected_;
  Unit* last_begun_ = nullptr;
  std::vector<Unit*> last_finished_;  // the latest first
};

}  // namespace shardgrad::detail
