#pragma once

#include <algorithm>
#include <cstddef>
#include <list>
#include <map>
#include <mutex>
#include <utility>

#include "shardgrad/core/cuda/driver_lock.h"
#include "shardgrad/core/cuda/gpu.h"

// What the vendors' libraries keep between calls.
namespace shardgrad::kernels::cuda {

/// The card's one `State`, made from the card on first use. Like the card it is never destroyed,
/// because CUDA shuts down before static objects do.
template <class State>
State& state_of(detail::Gpu& gpu) {
  static std::mutex mutex;
  static auto& states = *new std::map<const detail::Gpu*, State>;
  const std::scoped_lock lock(mutex);
  if (const auto found = states.find(&gpu); found != states.end()) return found->second;
  const detail::DriverLock loading;
  return states.try_emplace(&gpu, gpu).first->second;
}

/// Keeps the plans that were used last. A model repeats a few dozen keys, which therefore stay at
/// the front, so a search from there needs no hash.
template <class Key, class Plan>
class PlanCache {
 public:
  explicit PlanCache(std::size_t capacity) : capacity_(capacity) {}

  /// Calls `make` if the key is new. The reference is valid until the next call.
  template <class Make>
  Plan& find(const Key& key, const Make& make) {
    const auto found = std::ranges::find(entries_, key, &Entry::first);
    if (found != entries_.end()) {
      entries_.splice(entries_.begin(), entries_, found);
    } else {
      const detail::DriverLock loading;
      entries_.emplace_front(key, make());
      if (entries_.size() > capacity_) entries_.pop_back();
    }
    return entries_.front().second;
  }

 private:
  using Entry = std::pair<Key, Plan>;

  std::size_t capacity_;
  std::list<Entry> entries_;
};

}  // namespace shardgrad::kernels::cuda
