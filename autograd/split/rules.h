#pragma once

#include <functional>

#include "shardgrad/autograd/ops/products.h"
#include "shardgrad/autograd/split/positions.h"

// How ops compute on tensors with tags. An op says what becomes of each dimension of each input.
// From that, one rule finds what a rank must compute and what must travel, and then runs the
// ordinary op on ordinary tensors.
namespace shardgrad::detail::split {

// A dimension's fate is the result's dimension that it becomes, counted from the end, or one of:

/// The result is a sum over it, so the ranks' results are added.
inline constexpr std::int64_t summed = 0;
/// The op mixes its positions in another way, so it is gathered first.
inline constexpr std::int64_t mixed = 1;
/// The program names places in it, which could be those of the whole or of a rank's part. A split
/// sequence shows its whole length, so for that this is the same as `mixed`.
inline constexpr std::int64_t indexed = 2;

/// Every dimension stays where it is.
Shape kept(const Tensor& x);
/// The same, apart from the dimensions from `first` up to `end`.
Shape kept_except(const Tensor& x, std::int64_t first, std::int64_t end, std::int64_t fate);
/// The result lacks dimension `dim`.
Shape without(const Tensor& x, std::int64_t dim, std::int64_t fate);

struct Input {
  Tensor tensor;  // may be undefined
  Shape fates;
};

/// An input of which every rank needs all.
inline Input all_of(const Tensor& x) { return {x, kept_except(x, 0, Shape::max_dims, mixed)}; }

/// An op's inputs as this rank computes with them. The first that is split decides, features before
/// positions; those that are split otherwise are gathered, and whole ones are cut to fit it.
/// If an input is split by context, only that split is dealt with, and the op must call itself.
class Local {
 public:
  Local(std::string_view op, const std::vector<Input>& inputs, Sum sum = Sum::repeatable);

  const Tensor& operator[](std::size_t input) const { return parts_[input]; }
  /// Null if the inputs are all whole by now.
  const Tag* deciding() const { return tag_.get(); }
  std::int64_t fate() const { return fate_; }
  /// The op's result, given what it made of these inputs.
  Tensor result(const Tensor& own) const;

 private:
  /// An input that the deciding tag does not split, as this rank needs it beside one that it does.
  Tensor beside(std::string_view op, const Input& whole, const Tensor& given,
                const Tensor& deciding) const;

  std::vector<Tensor> parts_;
  std::shared_ptr<const Tag> tag_;
  std::int64_t fate_ = mixed;
  Sum sum_;
};

/// Which ops pass on the terms of combined tensors: those that programs put between a sum over a
/// rank's part and their own collective.
enum class Terms : std::uint8_t {
  dropped,
  added,   ///< if the other inputs have terms too, or are 0
  scaled,  ///< if the other inputs have terms too, or are constant numbers
  copied,  ///< always
};

using Compute = std::function<Tensor(const std::vector<Tensor>& own)>;
Tensor apply(std::string_view op, const std::vector<Input>& inputs, Terms terms,
             const Compute& compute);

using Several = std::function<std::vector<Tensor>(const Tensor&)>;
using Binary = std::function<Tensor(const Operand&, const Operand&)>;
/// For views and copies.
Tensor moved(std::string_view op, const Tensor& x, const Shape& fates, const Unary& compute);
std::vector<Tensor> moved_apart(std::string_view op, const Tensor& x, const Shape& fates,
                                const Several& compute);
Tensor elementwise(std::string_view op, const Tensor& x, const Unary& compute);
Tensor elementwise(std::string_view op, const Operand& a, const Operand& b, const Binary& compute,
                   Terms terms = Terms::dropped);
/// For an op that mixes the dimensions of input 0 from `first` on, and keeps its shape.
Tensor normalised(std::string_view op, const std::vector<Tensor>& inputs, std::int64_t first,
                  const Compute& compute);

// In products.cpp.

/// How the sums over ranks around a product with this weight are to be taken.
Sum sum_around(const Tensor& weight);
Tensor matmul(const Tensor& a, const Tensor& b);
Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias, Activation activation);
/// The same, but gathered if the weight asks for whole products.
Tensor linear_as_layer(const Tensor& x, const Tensor& weight, const Tensor& bias,
                       Activation activation);

// In views.cpp. `reshape` is the ordinary op, for this rank's part and the shape that it gets.

using Reshape = std::function<Tensor(const Tensor&, const Shape&)>;
/// `shape` may be in the sizes of this rank's part, or in those of the whole.
Tensor reshaped(const char* op, const Tensor& x, const Shape& shape, const Reshape& reshape);
/// To this rank's `shape`, in which the split dimension is known to end up in `dim`.
Tensor reshaped_into(const char* op, const Tensor& x, const Shape& shape, std::int64_t dim,
                     const Reshape& reshape);
/// For split positions. `change` is the program's op, which would give the new shape without them.
Tensor reshaped_positions(const Tensor& x, const Unary& change, const Reshape& reshape);
/// Parts of `sizes` along the split dimension, each of which must hold whole repeats of the cut.
std::vector<Tensor> strips(const char* op, const Tensor& x, const std::vector<std::int64_t>& sizes);

// In vocabulary.cpp, for a split in rank order. No rank ever has the whole table or all the logits.

/// Whether dimension `dim` of `x` is split in that way.
bool is_vocabulary(const Tensor& x, std::int64_t dim);
Tensor look_up(const Tensor& indices, const Tensor& table);
/// One loss for each row of logits that are split along their last dimension.
Tensor class_losses(const char* op, const Tensor& logits, const Tensor& targets, double smoothing);

}  // namespace shardgrad::detail::split
