#pragma once

#include <functional>
#include <memory>
#include <shared_mutex>
#include <span>

#include "shardgrad/core/stream.h"

// Ops that ran side by side in forward, as those of DataParallel's replicas do, also run side by
// side in backward, each on the thread that ran its forward.
namespace shardgrad::detail {

struct Node;

/// A thread that runs ops on a caller's behalf. The nodes that it makes remember it.
struct Worker {
  /// The calling thread's worker, or null if the thread is not one.
  static std::shared_ptr<const Worker>& current();

  /// Runs a task on this worker, in the caller's modes. Empty if backward must stay on one thread.
  std::function<Event(std::function<void()>)> start;
};

/// The nodes at the start of `order` that workers made. If there are none, the first node alone.
std::span<Node* const> next_nodes(std::span<Node* const> order);

/// Calls `run` for each node on the worker that made it, in order, and waits. If two workers would
/// add to one gradient, it runs nothing and returns false, and the caller must run the nodes
/// itself. So the gradients are always those that one thread would compute.
bool run_on_workers(std::span<Node* const> nodes, const std::function<void(Node&)>& run);

/// While it lives, the other workers of this backward wait between two nodes. It is for code that
/// can reach any tensor: a hook, or a backward inside the backward.
class [[nodiscard]] PauseOtherWorkers {
 public:
  PauseOtherWorkers();
  PauseOtherWorkers(const PauseOtherWorkers&) = delete;
  PauseOtherWorkers& operator=(const PauseOtherWorkers&) = delete;
  ~PauseOtherWorkers();

 private:
  std::shared_mutex* running_;
};

}  // namespace shardgrad::detail
