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

/// The order in which a rank launches NCCL's kernels. A kernel waits for its peers' kernels, and
/// holds up those queued behind it. So all ranks must launch in one order, even if their programs
/// called the collectives of different groups in different orders.
///
/// A collective gets its place when all of its ranks have called it. Each rank proposes a stamp
/// above any that it has seen, the highest proposal wins, and ranks launch in the order of the
/// stamps (Skeen's algorithm). A send is a collective of two ranks, so it is launched only together
/// with its receive.
///
/// No CUDA call is made under the mutex, so the ranks can agree while the driver blocks.
class LaunchOrder {
 public:
  /// Threads of one process launch only under a `DriverLock`, and so are never hurried.
  explicit LaunchOrder(bool ranks_are_threads)
      : ranks_are_threads_(ranks_are_threads), may_hurry_(!ranks_are_threads) {}

  // On the thread that calls the collective.

  /// Queues the turn. The ranks must not begin to agree on it before the event that this returns.
  Event add(std::shared_ptr<Turn> turn);
  /// For a caller that waits for the collective: has it launched before the ranks have agreed, and
  /// returns true, if it would be next in any case. That is so when no other group has a collective
  /// to launch. The caller is waiting, so nothing that it calls later can come first.
  bool hurry(Turn& turn, const Event& agreed);
  void wait_until_launched(const Turn& turn);

  // On a group's thread.

  /// Gives the turn its stamp, once all ranks have called the collective. `highest` returns the
  /// highest of the ranks' proposals.
  void place(Turn& turn, const std::function<std::int64_t(std::int64_t)>& highest);
  /// Notes that a collective has failed. A kernel that was hurried could then wait for ever, so if
  /// there is one, `launch_next` throws.
  void note_failure(const std::exception_ptr& failure);

  // On the one thread that launches.

  /// Launches the next turn, or returns after `patience` if none is ready.
  void launch_next(std::chrono::milliseconds patience);
  /// Drops the turns that are waiting. From now on the calls above throw `reason`.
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
  int unchecked_ = 0;   // the turns that were hurried, and are not yet agreed on
  Event last_hurried_;  // reached when the latest hurried turn has been agreed on
};

}  // namespace shardgrad::detail
