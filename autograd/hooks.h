#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

namespace shardgrad {

/// Removes a hook on request. Dropping the handle leaves the hook in place.
class HookHandle {
 public:
  HookHandle() = default;
  /// For the functions that register hooks: `remove` clears the flag `active`.
  explicit HookHandle(std::weak_ptr<bool> active) : active_(std::move(active)) {}

  /// Stops the hook from running. It does nothing if the hook is already gone.
  void remove() const {
    if (const auto active = active_.lock()) *active = false;
  }

 private:
  std::weak_ptr<bool> active_;
};

namespace detail {

template <class Signature>
class HookList {
 public:
  HookHandle add(std::function<Signature> hook) {
    std::erase_if(entries_, [](const auto& entry) { return !entry->active; });
    const auto& entry = entries_.emplace_back(std::make_shared<Entry>(Entry{std::move(hook)}));
    return HookHandle(std::shared_ptr<bool>(entry, &entry->active));
  }

  /// Makes the hook that was added last run first.
  void move_last_to_front() { std::rotate(entries_.begin(), entries_.end() - 1, entries_.end()); }

  bool empty() const { return entries_.empty(); }

  /// Calls `visit(hook)` in the order of registration. Hooks may add and remove hooks meanwhile.
  void for_each(const auto& visit) const {
    for (const auto& entry : std::vector(entries_)) {
      if (entry->active) visit(entry->hook);
    }
  }

 private:
  struct Entry {
    std::function<Signature> hook;
    bool active = true;
  };
  std::vector<std::shared_ptr<Entry>> entries_;
};

}  // namespace detail
}  // namespace shardgrad
