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
  /// Starts to send `sent` to the next rank, and to fill `received` from the one before. The result
  /// waits for both. The ranks give equal sizes.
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
  std::vector<Run> runs;  // that this rank owns, in the order of its own elements
  /// The groups over which the tensor was divided, from the last division to the first. Gathering
  /// over each of them in turn makes it whole.
  std::vector<std::shared_ptr<ShardGroup>> groups;
  std::shared_ptr<ShardGroup> stages;  // the one among them that is a pipeline, if any
  bool elsewhere = false;              // another pipeline stage has all of it
  bool tied = false;                   // two pipeline stages have it
  bool duplicate = false;              // this is the second of those, which sums and gathers skip
};

/// What a rank keeps of a tensor whose own array is not, or not always, there.
struct Shard {
  Array value;  // the runs, back to back
  Array grad;   // the same, or undefined
};

/// A recipe that gives any element of a tensor without the others.
struct Initializer {
  std::optional<kernels::Distribution> distribution;  // without one, the constant `a`
  double a = 0;
  double b = 0;
  RandomKey key;
  /// If set, it fills a flat array with a run's values instead.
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
/// The same with that spelt out.
Placement placement_of(const Tensor& tensor);
Shape whole_shape(const Tensor& tensor);
bool is_elsewhere(const Tensor& tensor);

/// A tensor of the whole shape, of which this rank has `local`, placed like `tensor`.
Tensor placed_like(const Tensor& tensor, const Array& local);
/// Copies this rank's runs of `whole` into `local`. If that is deferred, the rest is never made.
void take_local(const Tensor& tensor, const Tensor& whole, const Array& local);
/// The inverse, and a collective if the tensor is split.
Array assemble(const Tensor& tensor, const Array& local);
/// Overwrites the tensor's value with `whole`.
void assign(const Tensor& tensor, const Tensor& whole);

/// From now on a whole tensor is only the runs of `placement`, seen in the shape `part`.
void make_split(const Tensor& tensor, Placement placement, const Shape& part);
/// From now on the rank owns only the elements from `first` on that fit in `value`, the others of
/// `group` own the rest, and `gathered` stands for them all.
void make_sharded(const Tensor& tensor, std::int64_t first, const Array& value,
                  std::shared_ptr<ShardGroup> group, Array gathered);
void set_placement(const Tensor& tensor, Placement placement);
/// Changes a leaf's dtype and device for everyone who holds it.
void convert_in_place(const Tensor& tensor, DType dtype, Device device);

}  // namespace shardgrad::detail
