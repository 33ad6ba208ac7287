#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>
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

  bool operator==(const Run&) const = default;
};

/// The ranks that own different parts of the same parameters.
class ShardGroup {
 public:
  ShardGroup() = default;
  ShardGroup(const ShardGroup&) = delete;
  ShardGroup& operator=(const ShardGroup&) = delete;
  virtual ~ShardGroup() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;
  /// The ranks that the group's members have in the world.
  virtual const std::vector<int>& members() const = 0;
  virtual void sum_over_ranks(const Array& array) = 0;
  /// `all` gets every rank's `own`, in rank order. The ranks give equal sizes.
  virtual void gather_from_ranks(const Array& all, const Array& own) = 0;
  /// `own` gets the sum of this rank's equal part of every rank's `all`.
  virtual void sum_parts_over_ranks(const Array& own, const Array& all) = 0;
  /// Starts to send `sent` to the next rank, and to fill `received` from the rank before. Returns a
  /// function that waits for both. The ranks give equal sizes.
  virtual std::function<void()> pass_to_next(const Array& sent, const Array& received,
                                             std::string_view label) = 0;
  /// Every rank's `own`, of any length, as one flat array.
  virtual Array gather_unequal(const Array& own, std::string_view label) = 0;
  /// Sends rank r the next `counts[r]` elements of `input`. Returns what each rank sent here.
  virtual std::vector<Array> exchange_unequal(const Array& input,
                                              const std::vector<std::int64_t>& counts,
                                              std::string_view label) = 0;
};

struct Placement {
  Shape shape;            // of the whole
  std::vector<Run> runs;  // those that this rank owns, in the order in which it stores them
  /// The groups over which the tensor was divided, from the last division to the first. Gathering
  /// over each of them in turn makes it whole.
  std::vector<std::shared_ptr<ShardGroup>> groups;
  std::shared_ptr<ShardGroup> stages;  // the group among them that is a pipeline, if any
  bool elsewhere = false;              // another pipeline stage has all of it
  bool tied = false;                   // two pipeline stages have it
  bool duplicate = false;              // the second of those copies, which sums and gathers skip
};

/// This rank's elements of a sharded tensor. The tensor's own array has memory only while FSDP has
/// gathered it, or never.
struct Shard {
  Array value;  // the runs, back to back
  Array grad;   // laid out like `value`, or undefined
};

/// A recipe for a tensor's first values. It can make any run of elements without making the others.
struct Initializer {
  std::optional<kernels::Distribution> distribution;  // without one, the constant `a`
  double a = 0;
  double b = 0;
  RandomKey key;
  /// If set, this replaces the fields above: it fills a flat array with the values of a run.
  std::function<void(Run, const Array&)> source;
};

/// A tensor that gets its memory and values on first use, or from the wrapper that shards it.
Tensor deferred_tensor(const Shape& shape, DType dtype, Device device,
                       const Initializer& initializer);
/// A CPU tensor whose elements are read only as they are needed.
Tensor lazy_tensor(const Shape& shape, DType dtype, std::function<void(Run, const Array&)> source);
/// Replaces the recipe of a tensor that has not been used yet, or else applies it.
void initialise(const Tensor& tensor, Initializer initializer);

const Array& local_value(const Tensor& tensor);
/// Undefined if there is no gradient.
const Array& local_grad(const Tensor& tensor);
/// Null if this rank owns the whole tensor.
const Placement* find_placement(const Tensor& tensor);
/// The tensor's placement, which for a whole tensor is one run of all its elements.
Placement placement_of(const Tensor& tensor);
Shape whole_shape(const Tensor& tensor);
bool is_elsewhere(const Tensor& tensor);

/// A tensor of the whole shape, of which this rank has `local`, placed like `tensor`.
Tensor placed_like(const Tensor& tensor, const Array& local);
/// Copies into `local` the runs of `whole` that this rank owns of `tensor`. If `whole` is a
/// `lazy_tensor`, its other elements are never read.
void take_local(const Tensor& tensor, const Tensor& whole, const Array& local);
/// The inverse of `take_local`: joins the ranks' `local` arrays into the whole. It is a collective
/// if `tensor` has a placement.
Array assemble(const Tensor& tensor, const Array& local);
/// Overwrites the tensor's value with `whole`.
void assign(const Tensor& tensor, const Tensor& whole);

/// For tensor parallelism: shrinks a whole tensor to the runs of `placement`, in the shape `part`.
void make_split(const Tensor& tensor, Placement placement, const Shape& part);
/// For FSDP: this rank keeps, in `value`, as many of its elements as fit there, starting at
/// `first`. The other ranks of `group` keep the rest. `gathered` becomes the tensor's array.
void make_sharded(const Tensor& tensor, std::int64_t first, const Array& value,
                  std::shared_ptr<ShardGroup> group, Array gathered);
void set_placement(const Tensor& tensor, Placement placement);
/// Changes a leaf's dtype and device for everyone who holds it.
void convert_in_place(const Tensor& tensor, DType dtype, Device device);

}  // namespace shardgrad::detail
