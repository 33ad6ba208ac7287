#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

#include "shardgrad/core/cuda/driver_lock.h"
#include "shardgrad/core/stream.h"

namespace shardgrad::detail {

/// One collective's place in a `LaunchOrder`, which alone writes to it.
struct Turn {
  std::array<int, 3> group;
  std::function<void()> launch;

  std::int64_t stamp = 0;  // 0 at first, then this rank's proposal, and then what all agreed on
  bool hurried = false;
  std::atomic<bool> agreed = false;
  std::atomic<bool> launched = false;
  std::unique_ptr<DriverLock> lock;
};

/// The order in which a rank launches NCCL's kernels. A kernel waits for its peers' and holds up
/// those behind it, so all ranks must follow one order, whichever their programs called them in.
///
/// A collective gets its place when all of its ranks have called it. Each proposes a stamp above
/// any that it has seen, the highest holds, and ranks launch by stamp (Skeen's algorithm). A send
/// is a collective of two, so it is launched only together with its receive.
///
/// No CUDA call is made under the mutex, so the ranks can agree while the driver blocks.
class LaunchOrder {
 public:
  /// Threads of one process launch only under a `DriverLock`, and so are never hurried.
  explicit LaunchOrder(bool ranks_are_threads)
      : ranks_are_threads_(ranks_are_threads), may_hurry_(!ranks_are_threads) {}

  // On the thread that calls the collective.

  /// The ranks must not begin to agree on it before the event that this returns.
  Event add(std::shared_ptr<Turn> turn);
  /// For a caller that waits for the collective: launches it without waiting for the other ranks,
  /// and returns true, if it is next in any case. That is so when no other group has a collective
  /// to launch, because the program's later ones could not come first on the CPU either.
  bool hurry(Turn& turn, const Event& agreed);
  void wait_until_launched(const Turn& turn);

  // On a group's thread.

  /// When all ranks have called it. `highest` finds the highest of their values.
  void place(Turn& turn, const std::function<std::int64_t(std::int64_t)>& highest);
  /// A kernel that was hurried may now wait for ever. If there is one, `launch_next` throws.
  void note_failure(const std::exception_ptr& failure);

  // On the one thread that launches.

  /// Returns after at most `patience` if there is nothing to launch.
  void launch_next(std::chrono::milliseconds patience);
  /// Drops what waits. From now on the calls above throw `reason`.
  void abandon(const std::exception_ptr& reason);

  bool empty();
  bool has_failed();

 private:
  using Turns = std::deque<std::shared_ptr<Turn>>;
  Turns::iterator next();
  void throw_failure() const;

  bool ranks_are_threads_;
  std::mutex mutex_;
  std::condition_variable changed_;
  Turns waiting_;  // in the order of the calls
  std::int64_t clock_ = 0;
  std::exception_ptr failure_;

  bool may_hurry_;
  std::thread::id caller_;
  int unchecked_ = 0;   // hurried, and not yet agreed on
  Event last_hurried_;  // reached when that has been agreed on
};

}  // namespace shardgrad::detail
