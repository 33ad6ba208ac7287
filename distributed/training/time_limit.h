#pragma once

#include <algorithm>
#include <chrono>
#include <optional>

namespace shardgrad::detail {

/// Seconds that the process may run for; 0 for no limit.
class TimeLimit {
 public:
  explicit TimeLimit(double seconds) : limit_(seconds) {}

  /// Whether to stop now. Call it at every chance to stop. The longest time so far between two
  /// calls must still fit twice before the limit: once for the next step, and once for the save.
  bool is_near() {
    const Seconds now = Clock::now() - process_start;
    longest_gap_ = std::max(longest_gap_, now - asked_at_.value_or(now));
    asked_at_ = now;
    return limit_.count() > 0 && now + 2 * longest_gap_ >= limit_;
  }

 private:
  using Clock = std::chrono::steady_clock;
  using Seconds = std::chrono::duration<double>;
  static inline const Clock::time_point process_start = Clock::now();

  Seconds limit_;
  Seconds longest_gap_{};
  std::optional<Seconds> asked_at_;
};

}  // namespace shardgrad::detail
