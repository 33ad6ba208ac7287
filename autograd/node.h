#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "shardgrad/autograd/leaf.h"
#include "shardgrad/autograd/op.h"

// The graph. A node points to the nodes that made its inputs, and saves arrays and never tensors,
// so there are no cycles.
namespace shardgrad::detail {

struct Node;
struct Tag;
struct Worker;
class ShardGroup;

/// One output of a node. An input that needs no gradient has an edge without a node.
struct Edge {
  std::shared_ptr<Node> node;
  std::size_t output = 0;
};

/// What a gradient for an output must look like, and who wants to see it.
struct Port {
  Shape shape;
  DType dtype;
  Device device;
  std::shared_ptr<const Tag> split;  // null unless the output is split
  HookList<Tensor(const Tensor&)> hooks;

  explicit Port(const Array& array)
      : shape(array.shape()), dtype(array.dtype()), device(array.device()) {}
};

/// A value kept for backward, with the version that it had.
class Saved {
 public:
  Saved(const Tensor& tensor, const PackHook* pack);
  Tensor unpack(const std::string& op) const;
  /// 0 if a hook has taken it.
  std::int64_t bytes() const { return array_.defined() ? array_.nbytes() : 0; }

 private:
  Array array_;
  std::function<Tensor()> unpack_;
  std::weak_ptr<Storage> storage_;
  std::uint64_t version_ = 0;
  std::shared_ptr<const Tag> split_;
};

struct Node {
  explicit Node(std::string op) : name(std::move(op)) {}
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;
  ~Node();

  std::string name;
  std::uint64_t sequence = 0;            // grows with the time of creation
  std::shared_ptr<const Worker> worker;  // the one that made it, if any
  std::vector<Edge> inputs;
  std::vector<Port> outputs;
  std::vector<Saved> saved;
  std::function<void(autograd::Backward&)> backward;  // empty once the saved values are freed
  std::unique_ptr<Leaf> leaf;
  /// Its backward never writes to a gradient, and computes on this rank's parts of split ones.
  bool pure = false;
  /// Set for a collective: the ranks over which its backward sums the gradient, which may be none.
  std::unique_ptr<std::vector<int>> backward_sums_over;
  /// Set for a leaf whose latest gradient the library has summed over these ranks.
  std::shared_ptr<ShardGroup> summed_over;
};

}  // namespace shardgrad::detail
