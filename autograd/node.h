#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "shardgrad/autograd/leaf.h"
#include "shardgrad/autograd/op.h"

// The graph that backward walks. It has a `Node` for each recorded op and each leaf. A node has an
// `Edge` to the node that made each of its inputs, and a `Port` for each of its outputs.
//
// A tensor owns the node that made it. If a node saved its own output as a tensor, it would own
// itself and never be freed. That is why nodes save arrays, which have no history.
namespace shardgrad::detail {

struct Node;
struct Tag;
struct Worker;
class ShardGroup;

/// Points to one output of a node. An input that needs no gradient has an edge without a node.
struct Edge {
  std::shared_ptr<Node> node;
  std::size_t output = 0;
};

/// The shape, dtype and device that the gradient of an output must have, and the hooks that see it.
struct Port {
  Shape shape;
  DType dtype;
  Device device;
  std::shared_ptr<const Tag> split;  // null unless the output is split
  HookList<Tensor(const Tensor&)> hooks;

  explicit Port(const Array& array)
      : shape(array.shape()), dtype(array.dtype()), device(array.device()) {}
};

/// A tensor's values, kept for backward, with the version that their storage had at the time.
class Saved {
 public:
  Saved(const Tensor& tensor, const PackHook* pack);
  /// The tensor, without history. Throws if it has been changed in place since it was saved.
  Tensor unpack(const std::string& op) const;
  /// The size of the array kept here, which is 0 if a pack hook took the tensor.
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
  std::uint64_t sequence = 0;            // larger for an op that finished later
  std::shared_ptr<const Worker> worker;  // the DataParallel thread that ran the op, if any
  std::vector<Edge> inputs;
  std::vector<Port> outputs;
  std::vector<Saved> saved;
  std::function<void(autograd::Backward&)> backward;  // empty once the saved values are freed
  std::unique_ptr<Leaf> leaf;                         // null for an op
  /// Set for a `PureOp`: its backward never writes to the gradients that it gets, and takes those
  /// of split tensors as this rank's parts, without tags.
  bool pure = false;
  /// Set for a collective: the ranks over which its backward sums the gradient. The list is empty
  /// if its backward does not sum.
  std::unique_ptr<std::vector<int>> backward_sums_over;
  /// Set for a leaf whose latest gradient the library has summed over these ranks.
  std::shared_ptr<ShardGroup> summed_over;
};

}  // namespace shardgrad::detail
