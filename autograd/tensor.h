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
/// Throws if `x` is split, unless it is the library that reads it outside any op.
void check_readable(const Tensor& x, bool by_program = true);
}  // namespace detail

class Operand;

struct BackwardOptions {
  /// Keeps saved tensors, so that backward can run through the graph again.
  bool retain_graph = false;
  /// Second derivatives are not supported: asking for them throws.
  bool create_graph = false;
};

/// An array of numbers that remembers where it came from. Copies are the same tensor, as in Python.
class Tensor {
 public:
  /// An undefined tensor, which stands for "none".
  Tensor() = default;

  bool defined() const { return impl_ != nullptr; }
  bool is_same(const Tensor& other) const { return impl_ == other.impl_; }
  const Shape& shape() const;
  const Shape& strides() const;
  std::int64_t size(std::int64_t dim) const { return shape()[dim]; }
  std::int64_t dim() const { return shape().size(); }
  std::int64_t numel() const { return shape().numel(); }
  DType dtype() const;
  Device device() const;
  bool is_contiguous() const;

  // Reading values.

  template <Element T = double>
  T item() const {
    detail::check_readable(*this);
    T value{};
    read(std::as_writable_bytes(std::span(&value, 1)), detail::dtype_of<T>);
    return value;
  }
  /// The elements in row-major order.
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

  /// The first element, in the tensor's own memory, which is on `device()` and laid out by
  /// `strides()`. `T` must be the tensor's dtype, or `void` for any.
  template <class T = void>
  T* data_ptr() const {
    if constexpr (std::is_void_v<T>) {
      return address(dtype());
    } else {
      return static_cast<T*>(address(detail::dtype_of<std::remove_const_t<T>>));
    }
  }

  // Gradients.

  bool requires_grad() const;
  const Tensor& requires_grad_(bool value = true) const;
  bool is_leaf() const;
  void backward(const Tensor& grad = {}, BackwardOptions options = {}) const;
  /// Undefined until a backward pass reaches this leaf. Of a sharded parameter it is this rank's
  /// part, and its `full_tensor()` the whole.
  Tensor grad() const;
  /// Copies `grad`, or with an undefined tensor drops the gradient.
  void set_grad(const Tensor& grad) const;
  /// Makes backward write this leaf's gradient into `buffer`, a contiguous tensor of its shape.
  void set_grad_destination(const Tensor& buffer) const;
  /// `hook` sees the whole gradient of this tensor, and returns another or an undefined tensor.
  HookHandle register_hook(std::function<Tensor(const Tensor& grad)> hook) const;
  /// `hook` runs when a backward pass has added all that it has to this leaf's gradient. Under DDP
  /// and FSDP it runs at the end of the pass, and sees the average.
  HookHandle register_post_accumulate_grad_hook(std::function<void()> hook) const;
  /// The elements that this rank owns: a flat slice of a sharded parameter, or else all of them.
  Tensor local() const;
  /// All the elements, detached. A sharded or split tensor is gathered, so every rank must call
  /// this.
  Tensor full_tensor() const;
  /// That tensor's shape. It differs from `shape()` only under tensor parallelism.
  Shape full_shape() const;

  // Views, which share their elements with this tensor.

  Tensor detach() const;
  /// One size may be -1.
  Tensor view(const Shape& shape) const;
  Tensor transpose(std::int64_t dim0, std::int64_t dim1) const;
  Tensor permute(const Shape& dims) const;
  Tensor squeeze(const Dims& dims = {}) const;
  Tensor unsqueeze(std::int64_t dim) const;
  Tensor expand(const Shape& shape) const;
  /// Python's `[start:end:step]` along `dim`.
  Tensor slice(std::int64_t dim, std::int64_t start,
               std::int64_t end = std::numeric_limits<std::int64_t>::max(),
               std::int64_t step = 1) const;
  Tensor select(std::int64_t dim, std::int64_t index) const;
  Tensor operator[](std::int64_t index) const { return select(0, index); }
  std::vector<Tensor> split(std::int64_t size, std::int64_t dim = 0) const;
  std::vector<Tensor> split_with_sizes(const std::vector<std::int64_t>& sizes,
                                       std::int64_t dim = 0) const;
  std::vector<Tensor> chunk(std::int64_t chunks, std::int64_t dim = 0) const;
  std::vector<Tensor> unbind(std::int64_t dim = 0) const;

  // These copy only if they must, apart from `clone`.

  Tensor reshape(const Shape& shape) const;
  Tensor flatten(std::int64_t start_dim = 0, std::int64_t end_dim = -1) const;
  Tensor contiguous() const;
  Tensor clone() const;
  Tensor to(DType dtype) const;
  Tensor to(Device device) const;

  // The two commonest reductions; reductions.h has them all.

  Tensor sum(const Dims& dims = {}, bool keepdim = false) const;
  Tensor mean(const Dims& dims = {}, bool keepdim = false) const;

  // In-place writes. They are differentiable, but throw on a view or a leaf that needs a gradient.

  const Tensor& copy_(const Tensor& source) const;
  const Tensor& fill_(Scalar value) const;
  const Tensor& zero_() const { return fill_(0); }
  const Tensor& add_(const Operand& other, Scalar alpha = 1) const;
  const Tensor& sub_(const Operand& other) const;
  const Tensor& mul_(const Operand& other) const;
  const Tensor& div_(const Operand& other) const;
  const Tensor& clamp_(std::optional<Scalar> min, std::optional<Scalar> max = {}) const;
  const Tensor& masked_fill_(const Tensor& mask, Scalar value) const;
  const Tensor& operator+=(const Operand& other) const { return add_(other); }
  const Tensor& operator-=(const Operand& other) const { return sub_(other); }
  const Tensor& operator*=(const Operand& other) const { return mul_(other); }
  const Tensor& operator/=(const Operand& other) const { return div_(other); }

  /// Assigning rebinds a variable. `x[0] = y` would do nothing, so it does not compile.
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

  /// Undefined for a number.
  const Tensor& tensor() const { return tensor_; }
  const std::optional<Scalar>& scalar() const { return scalar_; }

 private:
  Tensor tensor_;
  std::optional<Scalar> scalar_;
};

std::string to_string(const Tensor& tensor);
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
