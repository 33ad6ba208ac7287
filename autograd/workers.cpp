#include "shardgrad/autograd/workers.h"

#include <algorithm>
#include <map>
#include <unordered_map>

#include "shardgrad/autograd/node.h"

namespace shardgrad::detail {
namespace {

/// Each worker holds a shared lock on this mutex while it runs a node. `PauseOtherWorkers` takes
/// the exclusive lock.
thread_local std::shared_mutex* running_a_node = nullptr;

bool workers_are_independent(std::span<Node* const> nodes) {
  std::unordered_map<const Node*, const Worker*> users;
  return std::ranges::all_of(nodes, [&](const Node* node) {
    const auto claim = [&](const Node* used) {
      return used == nullptr ||
             users.try_emplace(used, node->worker.get()).first->second == node->worker.get();
    };
    return claim(node) && std::ranges::all_of(node->inputs, claim,
                                              [](const Edge& input) { return input.node.get(); });
  });
}

}  // namespace

std::shared_ptr<const Worker>& Worker::current() {
  thread_local std::shared_ptr<const Worker> worker;
  return worker;
}

std::span<Node* const> next_nodes(std::span<Node* const> order) {
  const auto end = std::ranges::find_if(
      order, [](const Node* node) { return !node->worker || !node->worker->start; });
  return order.first(std::max<std::size_t>(end - order.begin(), 1));
}

bool run_on_workers(std::span<Node* const> nodes, const std::function<void(Node&)>& run) {
  struct Share {
    std::vector<Node*> nodes;
    std::exception_ptr failure;
    Event done;
  };
  // In a nested backward the caller is itself a worker, and would wait for its own thread.
  if (Worker::current() || !workers_are_independent(nodes)) return false;
  std::map<const Worker*, Share> shares;
  for (Node* node : nodes) shares[node->worker.get()].nodes.push_back(node);
  if (shares.size() == 1) return false;

  std::shared_mutex running;
  for (auto& [worker, share] : shares) {
    share.done = worker->start([&, &own = share] {
      const Scoped identity(Worker::current(), own.nodes[0]->worker);
      const Scoped known(running_a_node, &running);
      try {
        for (Node* node : own.nodes) {
          const std::shared_lock lock(running);
          run(*node);
        }
      } catch (...) {
        own.failure = std::current_exception();
      }
    });
  }
  for (const auto& [worker, share] : shares) share.done.wait();
  for (const auto& [worker, share] : shares) {
    if (share.failure) std::rethrow_exception(share.failure);
  }
  return true;
}

PauseOtherWorkers::PauseOtherWorkers() : running_(std::exchange(running_a_node, nullptr)) {
  if (running_ == nullptr) return;
  running_->unlock_shared();
  running_->lock();
}

PauseOtherWorkers::~PauseOtherWorkers() {
  if (running_ == nullptr) return;
  running_->unlock();
  running_->lock_shared();
  running_a_node = running_;
}

}  // namespace shardgrad::detail
