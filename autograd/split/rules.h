#pragma once

#include <functional>

#include "shardgrad/autograd/ops/products.h"
#include "shardgrad/autograd/split/positions.h"

// How ops compute on tensors with tags (read tag.h first). An op lists the "fate" of each dimension
// of each input, which says what becomes of that dimension. From the fates, `Local` works out what
// must be gathered or cut. The op then runs as usual on this rank's parts, and `Local::result` tags
// or sums what it made.
//
// For example, a matrix product has the fates {-2, summed} for its left input and {summed, -1} for
// its right. Splitting the right input's columns gives a result that is split along dimension -1.
// Splitting its rows gives each rank one term of a sum.
namespace shardgrad::detail::split {

// A dimension's fate is the result's dimension that it becomes, counted from the end, or one of:

/// The op sums over the dimension, so the ranks' results are added.
inline constexpr std::int64_t summed = 0;
/// The op combines elements along the dimension in another way, as softmax does, so the input is
/// gathered first.
inline constexpr std::int64_t mixed = 1;
/// The program gives indices into the dimension. They could count in the whole or in this rank's
/// part, so the op throws. Indices into a split sequence always count in the whole, so there this
/// is the same as `mixed`.
inline constexpr std::int64_t indexed = 2;

/// The fates for an op that leaves every dimension of `x` where it is.
Shape kept(const Tensor& x);
/// As `kept`, but the dimensions from `first` up to `end` have `fate`.
Shape kept_except(const Tensor& x, std::int64_t first, std::int64_t end, std::int64_t fate);
/// The fates for an op that removes dimension `dim`, which has `fate`.
Shape without(const Tensor& x, std::int64_t dim, std::int64_t fate);

struct Input {
  Tensor tensor;  // may be undefined
  Shape fates;    // one for each dimension
};

/// An input that every rank needs whole.
inline Input all_of(const Tensor& x) { return {x, kept_except(x, 0, Shape::max_dims, mixed)}; }

/// An op's inputs as this rank computes with them.
///
/// One input decides how the work is divided: the first whose split can stay, with split features
/// preferred to split positions. Inputs that are split in another way are gathered, and whole
/// inputs are cut to match the deciding one.
///
/// If context parallelism has split an input, only that outer split is handled. The parts may then
/// still have tags, so the op must call itself on them.
class Local {
 public:
  Local(std::string_view op, const std::vector<Input>& inputs, Sum sum = Sum::repeatable);

  const Tensor& operator[](std::size_t input) const { return parts_[input]; }
  /// The tag of the deciding input. Null if no split could stay, so that the inputs are now whole.
  const Tag* deciding() const { return tag_.get(); }
  /// The fate of the deciding input's split dimension.
  std::int64_t fate() const { return fate_; }
  /// The op's result, given what this rank computed from its parts: `own` with a tag, or the sum of
  /// `own` over the ranks.
  Tensor result(const Tensor& own) const;

 private:
  /// Prepares a whole input for use with the deciding input's part: cuts it to match, or marks it
  /// so that its gradient is summed over the ranks. `given` is the input before it was gathered.
  Tensor beside(std::string_view op, const Input& whole, const Tensor& given,
                const Tensor& deciding) const;

  std::vector<Tensor> parts_;
  std::shared_ptr<const Tag> tag_;
  std::int64_t fate_ = mixed;
  Sum sum_;
};

/// Whether an op's result keeps a term (see `Tag::term`) when an input has one. The ops that keep
/// it are those that programs put between a sum over a rank's part and their own collective.
enum class Terms : std::uint8_t {
  dropped,  ///< never
  added,    ///< if the other inputs have terms too, or are 0
  scaled,   ///< if the other inputs have terms too, or are constant numbers
  copied,   ///< always
};

using Compute = std::function<Tensor(const std::vector<Tensor>& own)>;
/// Runs `compute` on the inputs' `Local` parts, and again on their terms if `terms` keeps them.
Tensor apply(std::string_view op, const std::vector<Input>& inputs, Terms terms,
             const Compute& compute);

using Several = std::function<std::vector<Tensor>(const Tensor&)>;
using Binary = std::function<Tensor(const Operand&, const Operand&)>;
/// `apply` for a view or a copy of one tensor.
Tensor moved(std::string_view op, const Tensor& x, const Shape& fates, const Unary& compute);
/// `moved` for an op that returns several views, such as `unbind`.
std::vector<Tensor> moved_apart(std::string_view op, const Tensor& x, const Shape& fates,
                                const Several& compute);
Tensor elementwise(std::string_view op, const Tensor& x, const Unary& compute);
Tensor elementwise(std::string_view op, const Operand& a, const Operand& b, const Binary& compute,
                   Terms terms = Terms::dropped);
/// For an op that mixes the dimensions of input 0 from `first` on, and keeps its shape.
Tensor normalised(std::string_view op, const std::vector<Tensor>& inputs, std::int64_t first,
                  const Compute& compute);

// In products.cpp.

/// `Sum::final` for the weight of a split layer, and `Sum::repeatable` for any other tensor.
Sum sum_around(const Tensor& weight);
Tensor matmul(const Tensor& a, const Tensor& b);
Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias, Activation activation);
/// `linear`, with the result gathered if the weight's tag has `whole_products`.
Tensor linear_as_layer(const Tensor& x, const Tensor& weight, const Tensor& bias,
                       Activation activation);

// In views.cpp. `reshape` is the ordinary op, for this rank's part and the shape that it gets.

using Reshape = std::function<Tensor(const Tensor&, const Shape&)>;
/// Reshapes a tensor with a tag. `shape` may have the sizes of this rank's part, or of the whole.
Tensor reshaped(const char* op, const Tensor& x, const Shape& shape, const Reshape& reshape);
/// Reshapes this rank's part to `shape`, in which `dim` is known to be the split dimension.
Tensor reshaped_into(const char* op, const Tensor& x, const Shape& shape, std::int64_t dim,
                     const Reshape& reshape);
/// Reshapes a tensor whose positions are split. `change` is the op that the program called, which
/// gives the new shape when it is applied to a tensor with all positions.
Tensor reshaped_positions(const Tensor& x, const Unary& change, const Reshape& reshape);
/// `split_with_sizes` along the split dimension. Each size must cover whole repeats of the cut, as
/// the query, key and value of a joint projection do.
std::vector<Tensor> strips(const char* op, const Tensor& x, const std::vector<std::int64_t>& sizes);

// In vocabulary.cpp, for an embedding table or logits of which each rank has one range of token
// ids. No rank ever has the whole table or all the logits.

/// Whether dimension `dim` of `x` is split into one range for each rank, in rank order.
bool is_vocabulary(const Tensor& x, std::int64_t dim);
/// `embedding`: each rank looks up the ids in its range, and the ranks' results are added.
Tensor look_up(const Tensor& indices, const Tensor& table);
/// One loss for each row of logits that are split along their last dimension.
Tensor class_losses(const char* op, const Tensor& logits, const Tensor& targets, double smoothing);

}  // namespace shardgrad::detail::split
