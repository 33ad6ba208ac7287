#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <iosfwd>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <vector>

#include "shardgrad/autograd/hooks.h"
#include "shardgrad/core/device.h"
#include "shardgrad/core/dtype.h"
#include "shardgrad/core/scalar.h"
#include "shardgrad/core/shape.h"

namespace shardgrad {

namespace detail {
struct TensorImpl;
struct Access;
}  // namespace detail

class Tensor;

namespace detail {
/// Throws if `x` is split and its memory may not be read. Outside an op, a split parameter may be
/// read, and the library (`by_program` false) may read any tensor whose positions are whole.
void check_readable(const Tensor& x, bool by_program = true);
}  // namespace detail

class Operand;

/// The options of a backward pass.
struct BackwardOptions {
  /// Keeps saved tensors, so that backward can run through the graph again.
  bool retain_graph = false;
  /// Second derivatives are not supported: asking for them throws.
  bool create_graph = false;
};

/// An array of numbers that remembers which ops made it, so that gradients can flow back. A copy of
/// a `Tensor` is another handle to the same tensor, as in Python; `clone` copies the elements. A
/// negative dimension counts from the end.
class Tensor {
 public:
  /// An undefined tensor, which stands for "none".
  Tensor() = default;

  /// False for a default-constructed tensor, on which most other methods throw.
  bool defined() const { return impl_ != nullptr; }
  /// Whether both are handles to one tensor. A view of a tensor is another tensor.
  bool is_same(const Tensor& other) const { return impl_ == other.impl_; }
  /// The size of each dimension. Under tensor parallelism these are the sizes of this rank's part.
  const Shape& shape() const;
  /// For each dimension, how many elements apart its neighbours lie in memory.
  const Shape& strides() const;
  /// The size of one dimension of `shape()`.
  std::int64_t size(std::int64_t dim) const { return shape()[dim]; }
  /// The number of dimensions, which is 0 for a scalar.
  std::int64_t dim() const { return shape().size(); }
  /// The number of elements: the product of `shape()`.
  std::int64_t numel() const { return shape().numel(); }
  /// The type of the elements.
  DType dtype() const;
  /// Where the elements are stored.
  Device device() const;
  /// Whether the elements lie in memory in row-major order, without gaps.
  bool is_contiguous() const;

  // Reading values.

  /// The only element, converted to `T`. Throws unless there is exactly one. It waits for a GPU.
  template <Element T = double>
  T item() const {
    detail::check_readable(*this);
    T value{};
    read(std::as_writable_bytes(std::span(&value, 1)), detail::dtype_of<T>);
    return value;
  }
  /// A copy of the elements in row-major order, converted to `T`. It waits for a GPU.
  template <Element T>
  std::vector<T> to_vector() const {
    detail::check_readable(*this);
    std::vector<std::conditional_t<std::is_same_v<T, bool>, std::uint8_t, T>> values(numel());
    read(std::as_writable_bytes(std::span(values)), detail::dtype_of<T>);
    if constexpr (std::is_same_v<T, bool>) {
      return {values.begin(), values.end()};
    } else {
      return values;
    }
  }

  /// A pointer to the first element, in the tensor's own memory, which is on `device()` and laid
  /// out by `strides()`. `T` must be the tensor's dtype, or `void` for any.
  template <class T = void>
  T* data_ptr() const {
    if constexpr (std::is_void_v<T>) {
      return address(dtype());
    } else {
      return static_cast<T*>(address(detail::dtype_of<std::remove_const_t<T>>));
    }
  }

  // Gradients.

  /// Whether backward computes a gradient for this tensor. False for an undefined one.
  bool requires_grad() const;
  /// Says whether this leaf gets a gradient, and returns it. Only a floating-point tensor can.
  const Tensor& requires_grad_(bool value = true) const;
  /// Whether no recorded op made this tensor. Only leaves keep their gradients.
  bool is_leaf() const;
  /// Adds this tensor's gradient to the `grad()` of every leaf that it depends on. `grad` is the
  /// gradient to start from; it may be left out if the tensor has one element, and is then 1.
  void backward(const Tensor& grad = {}, BackwardOptions options = {}) const;
  /// The gradient that backward passes have added up in this leaf; undefined until one reaches it.
  /// For a sharded parameter it is this rank's part, whose `full_tensor()` is the whole gradient.
  Tensor grad() const;
  /// Replaces this leaf's gradient by a copy of `grad`, or drops it if `grad` is undefined.
  void set_grad(const Tensor& grad) const;
  /// Makes backward write this leaf's gradient into `buffer`, a contiguous tensor of its shape.
  void set_grad_destination(const Tensor& buffer) const;
  /// In backward, `hook` gets this tensor's gradient once all its uses have added to it. The hook
  /// returns a replacement, or an undefined tensor to keep the gradient.
  HookHandle register_hook(std::function<Tensor(const Tensor& grad)> hook) const;
  /// `hook` runs when a backward pass has added all that it has to this leaf's gradient. Under DDP
  /// and FSDP it runs at the end of the pass, and sees the average.
  HookHandle register_post_accumulate_grad_hook(std::function<void()> hook) const;
  /// The elements that this rank owns: a flat slice of a sharded parameter, or else all of them.
  Tensor local() const;
  /// All the elements, detached. A sharded or split tensor is gathered, so every rank must call
  /// this.
  Tensor full_tensor() const;
  /// The shape of `full_tensor()`. It differs from `shape()` only under tensor parallelism.
  Shape full_shape() const;

  // Views, which share their elements with this tensor.

  /// The same memory without a history, so that no gradient flows back through the result.
  Tensor detach() const;
  /// A view in another shape, of which one size may be -1. Throws if the strides do not allow it.
  Tensor view(const Shape& shape) const;
  /// A view with two dimensions swapped.
  Tensor transpose(std::int64_t dim0, std::int64_t dim1) const;
  /// A view whose dimension i is this tensor's dimension `dims[i]`.
  Tensor permute(const Shape& dims) const;
  /// A view without those of `dims` that have size 1. By default all dimensions of size 1 go.
  Tensor squeeze(const Dims& dims = {}) const;
  /// A view with a new dimension of size 1 at `dim`.
  Tensor unsqueeze(std::int64_t dim) const;
  /// A view that is broadcast to `shape`, where -1 keeps a size. Repeated elements share memory.
  Tensor expand(const Shape& shape) const;
  /// A view of Python's `[start:end:step]` along `dim`. The step must be positive.
  Tensor slice(std::int64_t dim, std::int64_t start,
               std::int64_t end = std::numeric_limits<std::int64_t>::max(),
               std::int64_t step = 1) const;
  /// A view of one slice along `dim`, without that dimension. A negative index counts from the end.
  Tensor select(std::int64_t dim, std::int64_t index) const;
  /// The view `select(0, index)`.
  Tensor operator[](std::int64_t index) const { return select(0, index); }
  /// Views of `size` slices each along `dim`. The last may have fewer.
  std::vector<Tensor> split(std::int64_t size, std::int64_t dim = 0) const;
  /// Consecutive views along `dim`, of `sizes` that must add up to that dimension's size.
  std::vector<Tensor> split_with_sizes(const std::vector<std::int64_t>& sizes,
                                       std::int64_t dim = 0) const;
  /// `split` with the smallest size that gives at most `chunks` views.
  std::vector<Tensor> chunk(std::int64_t chunks, std::int64_t dim = 0) const;
  /// A view of each slice along `dim`, without that dimension.
  std::vector<Tensor> unbind(std::int64_t dim = 0) const;

  // These copy only if they must, apart from `clone`.

  /// As `view`, but it copies if the strides do not allow a view.
  Tensor reshape(const Shape& shape) const;
  /// A `reshape` that merges the dimensions from `start_dim` to `end_dim`, both included.
  Tensor flatten(std::int64_t start_dim = 0, std::int64_t end_dim = -1) const;
  /// This tensor if it is contiguous, or else a `clone`.
  Tensor contiguous() const;
  /// A contiguous copy in new memory. Gradients flow back through it.
  Tensor clone() const;
  /// A differentiable copy in `dtype`, or this tensor itself if it has that dtype.
  Tensor to(DType dtype) const;
  /// A differentiable copy on `device`, or this tensor itself if it is there.
  Tensor to(Device device) const;

  // The two commonest reductions; reductions.h has them all.

  /// The sum over `dims`, by default over all. Integers and bools give int64.
  Tensor sum(const Dims& dims = {}, bool keepdim = false) const;
  /// The mean of a floating-point tensor over `dims`, by default over all.
  Tensor mean(const Dims& dims = {}, bool keepdim = false) const;

  // In-place writes, which return this tensor. They are differentiable, but outside a `NoGrad` they
  // throw on a view or a leaf that needs a gradient. Operands broadcast to this tensor's shape.

  /// Overwrites the elements with `source`, which is broadcast, and may have any dtype and device.
  const Tensor& copy_(const Tensor& source) const;
  /// Sets every element to `value`.
  const Tensor& fill_(Scalar value) const;
  /// Sets every element to 0.
  const Tensor& zero_() const { return fill_(0); }
  /// Adds `alpha * other` in place.
  const Tensor& add_(const Operand& other, Scalar alpha = 1) const;
  /// Subtracts `other` in place.
  const Tensor& sub_(const Operand& other) const;
  /// Multiplies by `other` in place.
  const Tensor& mul_(const Operand& other) const;
  /// Divides by `other` in place. Throws for an integer tensor, which cannot hold the result.
  const Tensor& div_(const Operand& other) const;
  /// Limits the elements to the range from `min` to `max` in place. One bound may be left out.
  const Tensor& clamp_(std::optional<Scalar> min, std::optional<Scalar> max = {}) const;
  /// Sets the elements to `value` where the bool tensor `mask` is true.
  const Tensor& masked_fill_(const Tensor& mask, Scalar value) const;
  ///@{
  /// Arithmetic in place, as by `add_`, `sub_`, `mul_` and `div_`.
  const Tensor& operator+=(const Operand& other) const { return add_(other); }
  const Tensor& operator-=(const Operand& other) const { return sub_(other); }
  const Tensor& operator*=(const Operand& other) const { return mul_(other); }
  const Tensor& operator/=(const Operand& other) const { return div_(other); }
  ///@}

  /// Assigning makes a variable refer to another tensor, and copies no elements. `x[0] = y` would
  /// do nothing, so it does not compile; write `x[0].copy_(y)`.
  Tensor& operator=(const Tensor&) & = default;
  Tensor& operator=(Tensor&&) & = default;
  Tensor(const Tensor&) = default;
  Tensor(Tensor&&) = default;
  ~Tensor() = default;

 private:
  friend detail::Access;
  void read(std::span<std::byte> into, DType dtype) const;
  void* address(DType expected) const;

  std::shared_ptr<detail::TensorImpl> impl_;
};

/// An argument that is a tensor or a number.
class Operand {
 public:
  Operand(Tensor tensor) : tensor_(std::move(tensor)) {}
  Operand(Scalar scalar) : scalar_(scalar) {}
  template <class T>
    requires std::is_arithmetic_v<T>
  Operand(T number) : scalar_(number) {}

  /// The tensor, which is undefined if the operand is a number.
  const Tensor& tensor() const { return tensor_; }
  /// The number, which is empty if the operand is a tensor.
  const std::optional<Scalar>& scalar() const { return scalar_; }

 private:
  Tensor tensor_;
  std::optional<Scalar> scalar_;
};

/// The values as text, with the dtype and device unless they are float32 and the CPU. Of more than
/// 1000 elements, only the first and last three along each dimension are shown.
std::string to_string(const Tensor& tensor);
/// Writes `to_string(tensor)`.
std::ostream& operator<<(std::ostream& stream, const Tensor& tensor);

namespace detail {

/// Calls `visit` on each tensor in a value: itself, or those in containers, tuples and optionals.
template <class T>
void for_each_tensor(T& value, const auto& visit) {
  using Plain = std::remove_const_t<T>;
  if constexpr (std::is_same_v<Plain, Tensor>) {
    if (value.defined()) visit(value);
  } else if constexpr (requires { value.tensors(); }) {
    std::apply([&](auto&... parts) { (for_each_tensor(parts, visit), ...); }, value.tensors());
  } else if constexpr (requires {
                         // NOLINTNEXTLINE(modernize-type-traits): _v would be a hard error
                         requires std::tuple_size<Plain>::value > 0;
                         std::get<0>(value);
                       }) {
    std::apply([&](auto&... parts) { (for_each_tensor(parts, visit), ...); }, value);
  } else if constexpr (requires {
                         value.has_value();
                         *value;
                       }) {
    if (value.has_value()) for_each_tensor(*value, visit);
  } else if constexpr (requires {
                         value.begin();
                         requires std::is_class_v<typename T::value_type>;
                         requires !std::is_same_v<typename T::value_type, Plain>;
                       }) {
    for (auto& part : value) for_each_tensor(part, visit);
  }
}

}  // namespace detail
}  // namespace shardgrad
