#include "shardgrad/distributed/groups/launch_order.h"

#include <algorithm>
#include <tuple>
#include <utility>

namespace shardgrad::detail {
namespace {

/// The most turns that may be hurried and not yet agreed on. With many more, a launch could block
/// on the driver's full queue, and then no thread could abort.
constexpr int most_unchecked = 128;

}  // namespace

Event LaunchOrder::add(std::shared_ptr<Turn> turn) {
  const std::scoped_lock lock(mutex_);
  if (failure_) turn->launch = nullptr;
  throw_failure();
  // Hurrying assumes that nothing is called while the caller waits, so a second thread ends it.
  const std::thread::id before = std::exchange(caller_, std::this_thread::get_id());
  if (before != std::thread::id() && before != caller_) may_hurry_ = false;
  waiting_.push_back(std::move(turn));
  changed_.notify_all();
  return last_hurried_;  // so that the new turn gets a higher stamp than the hurried ones
}

bool LaunchOrder::hurry(Turn& turn, const Event& agreed) {
  std::unique_lock lock(mutex_);
  const auto same_group = [&](const auto& other) { return other->group == turn.group; };
  const auto settled = [&] { return turn.hurried || turn.agreed || !may_hurry_; };
  changed_.wait(lock, [&] {
    return settled() || (unchecked_ < most_unchecked && std::ranges::all_of(waiting_, same_group));
  });
  if (settled()) return turn.hurried;
  for (auto earlier = waiting_.begin(); !turn.hurried; ++earlier) {
    if (!std::exchange((*earlier)->hurried, true) && !(*earlier)->agreed) ++unchecked_;
  }
  last_hurried_ = agreed;
  changed_.notify_all();
  return true;
}

void LaunchOrder::wait_until_launched(const Turn& turn) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return turn.launched || failure_; });
  if (!turn.launched) throw_failure();
}

void LaunchOrder::place(Turn& turn, const std::function<std::int64_t(std::int64_t)>& highest) {
  // Every rank takes the driver lock before the first rank launches, and keeps it until it has
  // launched too.
  auto driver =
      ranks_are_threads_ ? std::make_unique<DriverLock>(DriverLock::nccl_launch) : nullptr;
  std::unique_lock lock(mutex_);
  throw_failure();
  std::int64_t stamp = turn.stamp = ++clock_;
  lock.unlock();
  try {
    stamp = highest(stamp);
  } catch (...) {
    lock.lock();
    turn.stamp = 0;  // so that the failed turn holds up no other
    changed_.notify_all();
    throw;
  }
  lock.lock();
  throw_failure();
  turn.stamp = stamp;
  clock_ = std::max(clock_, stamp);
  turn.lock = std::move(driver);
  turn.agreed = true;
  if (turn.hurried) --unchecked_;
  changed_.notify_all();
}

void LaunchOrder::note_failure(const std::exception_ptr& failure) {
  const std::scoped_lock lock(mutex_);
  may_hurry_ = false;
  if (unchecked_ > 0 && !failure_) failure_ = failure;
  changed_.notify_all();
}

LaunchOrder::Turns::iterator LaunchOrder::next() {
  if (waiting_.empty() || waiting_.front()->hurried) return waiting_.begin();
  // The lowest stamp is next once it is agreed on: the other proposals can only grow, and a turn
  // without a stamp will get a higher one.
  const auto lowest = std::ranges::min_element(waiting_, {}, [](const auto& turn) {
    return std::tuple(turn->stamp == 0, turn->stamp, turn->group);
  });
  return (*lowest)->agreed ? lowest : waiting_.end();
}

void LaunchOrder::launch_next(std::chrono::milliseconds patience) {
  std::unique_lock lock(mutex_);
  if (!changed_.wait_for(lock, patience, [&] { return failure_ || next() != waiting_.end(); }))
    return;
  throw_failure();
  const auto found = next();
  const std::shared_ptr<Turn> turn = std::move(*found);
  waiting_.erase(found);
  const std::unique_ptr<DriverLock> driver = std::move(turn->lock);
  lock.unlock();
  std::exchange(turn->launch, nullptr)();
  lock.lock();
  turn->launched = true;
  changed_.notify_all();
}

void LaunchOrder::abandon(const std::exception_ptr& reason) {
  std::unique_lock lock(mutex_);
  if (!failure_) failure_ = reason;
  may_hurry_ = false;
  const Turns dropped = std::exchange(waiting_, {});
  changed_.notify_all();
  lock.unlock();
  for (const auto& turn : dropped) {
    turn->lock = nullptr;
    turn->launch = nullptr;
  }
}

bool LaunchOrder::empty() {
  const std::scoped_lock lock(mutex_);
  return waiting_.empty();
}

bool LaunchOrder::has_failed() {
  const std::scoped_lock lock(mutex_);
  return failure_ != nullptr;
}

void LaunchOrder::throw_failure() const {
  if (failure_) std::rethrow_exception(failure_);
}

}  // namespace shardgrad::detail
