#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "shardgrad/autograd/tensor.h"
#include "shardgrad/kernels/kernels.h"

// Which elements of a parameter a rank owns. Initialising, loading, exporting, clipping and
// optimising go through here, so none of them knows about strategies.
namespace shardgrad::detail {

/// Consecutive elements of the whole parameter, in row-major order.
struct Run {
  std::int64_t first;
  std::int64_t count;
};

/// The ranks that own different parts of the same parameters.
class ShardGroup {
 public:
  ShardGroup() = default;
  ShardGroup(const ShardGroup&) = delete;
  ShardGroup& operator=(const ShardGroup&) = delete;
  virtual ~ShardGroup() = default;

  virtual void sum_over_ranks(const Array& array) = 0;
};

struct Shard {
  Array value;  // the runs, back to back
  Array grad;   // the same, or undefined
  std::vector<Run> runs;
  std::shared_ptr<ShardGroup> group;
};

/// A recipe that gives any element of a tensor without the others.
struct Initializer {
  std::optional<kernels::Distribution> distribution;  // without one, the constant `a`
  double a = 0;
  double b = 0;
  RandomKey key;
};

/// A tensor that gets its memory and values on first use, or from the wrapper that shards it.
Tensor deferred_tensor(const Shape& shape, DType dtype, Device device,
                       const Initializer& initializer);
/// Replaces the recipe of a tensor that has not been used yet, or else applies it.
void initialise(const Tensor& tensor, Initializer initializer);

const Array& local_value(const Tensor& tensor);
/// Undefined if there is no gradient.
const Array& local_grad(const Tensor& tensor);
/// Null if this rank owns the whole tensor.
ShardGroup* shard_group(const Tensor& tensor);

/// Copies this rank's runs of `whole`, which is shaped like `tensor`, into `local`.
void take_local(const Tensor& tensor, const Array& whole, const Array& local);
/// The inverse, and a collective if the tensor is sharded.
Array assemble(const Tensor& tensor, const Array& local);
/// Overwrites the tensor's value with `whole`.
void assign(const Tensor& tensor, const Array& whole);

/// From now on the rank owns `shard` only, and `gathered` stands for the whole tensor.
void make_sharded(const Tensor& tensor, Shard shard, Array gathered);
/// Changes a leaf's dtype and device for everyone who holds it.
void convert_in_place(const Tensor& tensor, DType dtype, Device device);

}  // namespace shardgrad::detail
