#include <algorithm>
#include <numeric>

#include "shardgrad/autograd/ops/support.h"

namespace shardgrad {

using namespace detail;
using autograd::Backward;
using autograd::Op;

namespace {

Tensor view_of(const Tensor& source, Array array) {
  Tensor view = wrap(std::move(array));
  const auto& parent = Access::pointer(source);
  TensorImpl& impl = impl_of(view);
  impl.base = parent->base ? parent->base : parent;
  impl.rewrites = impl.base->rewrites;
  return view;
}

/// A view of all the elements in the same order.
Tensor reshaped(const char* name, const Tensor& x, const Shape& shape) {
  Op op(name, {x});
  return op.finish(view_of(x, array_of(x).view(shape)), [shape = x.shape()](Backward& back) {
    back.add_grad(0, back.grad().reshape(shape));
  });
}

/// The gradient of the whole, if those of its parts already lie together as the parts did.
Array rejoined(Backward& back, std::size_t count, const Shape& shape, const Shape& strides,
               const auto& cut) {
  Array whole = array_of(back.grad(0)).as_strided(shape, strides);
  for (std::size_t i = 0; i < count; ++i) {
    if (!back.has_grad(i) || !cut(whole, i).same_view(array_of(back.grad(i)))) return {};
  }
  return whole;
}

/// Views that `cut(array, i)` makes of different elements. Backward cuts the gradient alike.
template <class Cut>
std::vector<Tensor> parts(const char* name, const Tensor& x, std::size_t count, bool cover_all,
                          const Cut& cut) {
  Op op(name, {x});
  std::vector<Tensor> views;
  views.reserve(count);
  for (std::size_t i = 0; i < count; ++i) views.push_back(view_of(x, cut(array_of(x), i)));
  return op.finish(std::move(views), [=, shape = x.shape(), strides = x.strides()](Backward& back) {
    if (const Array joined = cover_all ? rejoined(back, count, shape, strides, cut) : Array();
        joined.defined())
      return back.add_grad(0, wrap(joined));
    const kernels::Sink whole =
        cover_all ? grad_sink(back, 0) : kernels::Sink{zeroed_grad_sink(back, 0), true};
    for (std::size_t i = 0; i < count; ++i)
      kernels::write(array_of(back.grad(i)), {cut(whole.array, i), whole.accumulate});
  });
}

Tensor copied(const char* name, const Tensor& x, DType dtype, Device device) {
  Op op(name, {x});
  const Array out(x.shape(), dtype, device);
  kernels::copy(array_of(x), out);
  return op.finish(wrap(out), [](Backward& back) { back.add_grad(0, back.grad()); });
}

}  // namespace

Tensor Tensor::detach() const { return wrap(array_of(*this)); }

Tensor Tensor::view(const Shape& shape) const {
  return reshaped("view", *this, infer_size("view", shape, numel()));
}

Tensor Tensor::reshape(const Shape& shape) const {
  const Shape resolved = infer_size("reshape", shape, numel());
  if (array_of(*this).try_view(resolved)) return reshaped("reshape", *this, resolved);
  Op op("reshape", {*this});
  return op.finish(
      wrap(kernels::reshape(array_of(*this), resolved)),
      [shape = this->shape()](Backward& back) { back.add_grad(0, back.grad().reshape(shape)); });
}

Tensor Tensor::flatten(std::int64_t start_dim, std::int64_t end_dim) const {
  const std::int64_t first = wrap_dim_of("flatten", start_dim, *this);
  const std::int64_t last = wrap_dim_of("flatten", end_dim, *this);
  check(first <= last, "flatten: dimension {} comes after {}", start_dim, end_dim);
  Shape flat = dim() == 0 ? Shape{1} : shape();
  for (std::int64_t d = last; d > first; --d) {
    flat[d - 1] *= flat[d];
    flat.erase(d);
  }
  return reshape(flat);
}

Tensor Tensor::squeeze(const Dims& dims) const {
  std::array<bool, Shape::max_dims> listed{};
  for (const std::int64_t d : dims) listed.at(wrap_dim_of("squeeze", d, *this)) = true;
  Shape kept;
  for (std::int64_t d = 0; d < dim(); ++d) {
    if (size(d) != 1 || !(dims.empty() || listed.at(d))) kept.push_back(size(d));
  }
  return reshaped("squeeze", *this, kept);
}

Tensor Tensor::unsqueeze(std::int64_t dim) const {
  Shape longer = shape();
  longer.insert(wrap_dim("unsqueeze", dim, this->dim() + 1), 1);
  return reshaped("unsqueeze", *this, longer);
}

Tensor Tensor::transpose(std::int64_t dim0, std::int64_t dim1) const {
  const std::int64_t a = wrap_dim_of("transpose", dim0, *this);
  const std::int64_t b = wrap_dim_of("transpose", dim1, *this);
  Op op("transpose", {*this});
  return op.finish(view_of(*this, a == b ? array_of(*this) : array_of(*this).transpose(a, b)),
                   [=](Backward& back) { back.add_grad(0, back.grad().transpose(a, b)); });
}

Tensor Tensor::permute(const Shape& dims) const {
  Shape order = dims;
  Shape inverse = dims;
  bool valid = dims.size() == dim();
  for (std::int64_t d = 0; valid && d < dim(); ++d) {
    order[d] = wrap_dim("permute", dims[d], dim());
    inverse[order[d]] = d;
    valid = std::count(order.begin(), order.begin() + d, order[d]) == 0;
  }
  check(valid, "permute: {} is not an order of the dimensions of {}", dims, shape());
  Op op("permute", {*this});
  return op.finish(view_of(*this, array_of(*this).permute(order)),
                   [inverse](Backward& back) { back.add_grad(0, back.grad().permute(inverse)); });
}

Tensor Tensor::expand(const Shape& shape) const {
  Shape resolved = shape;
  for (std::int64_t d = -std::min(dim(), shape.size()); d < 0; ++d) {
    if (shape[d] == -1) resolved[d] = size(d);
  }
  check_sizes("expand", resolved);
  check(broadcasts_to(this->shape(), resolved), "expand: shape {} does not broadcast to {}",
        this->shape(), shape);
  Op op("expand", {*this});
  return op.finish(view_of(*this, array_of(*this).expand(resolved)),
                   [](Backward& back) { back.add_grad(0, back.grad()); });
}

Tensor Tensor::slice(std::int64_t dim, std::int64_t start, std::int64_t end,
                     std::int64_t step) const {
  dim = wrap_dim("slice", dim, this->dim());
  check(step > 0, "slice: the step must be positive, got {}", step);
  const auto bound = [n = size(dim)](std::int64_t i) {
    return std::clamp<std::int64_t>(i < 0 ? i + n : i, 0, n);
  };
  const std::int64_t first = bound(start);
  const std::int64_t count = bound(end) > first ? (bound(end) - first - 1) / step + 1 : 0;
  return parts("slice", *this, 1, count == size(dim), [=](const Array& array, std::size_t) {
    return array.narrow(dim, first, count, step);
  })[0];
}

Tensor Tensor::select(std::int64_t dim, std::int64_t index) const {
  dim = wrap_dim("select", dim, this->dim());
  check(index >= -size(dim) && index < size(dim), "select: index {} is out of range for size {}",
        index, size(dim));
  if (index < 0) index += size(dim);
  return parts("select", *this, 1, false,
               [=](const Array& array, std::size_t) { return array.select(dim, index); })[0];
}

std::vector<Tensor> Tensor::split_with_sizes(const std::vector<std::int64_t>& sizes,
                                             std::int64_t dim) const {
  dim = wrap_dim("split", dim, this->dim());
  std::vector<std::int64_t> starts{0};
  for (const std::int64_t length : sizes) {
    check(length >= 0 && length <= size(dim), "split: a part of size {} does not fit in {}", length,
          size(dim));
    starts.push_back(starts.back() + length);
  }
  check(starts.back() == size(dim), "split: the sizes add up to {}, not {}", starts.back(),
        size(dim));
  return parts("split", *this, sizes.size(), true, [=](const Array& array, std::size_t i) {
    return array.narrow(dim, starts[i], starts[i + 1] - starts[i]);
  });
}

std::vector<Tensor> Tensor::split(std::int64_t size, std::int64_t dim) const {
  const std::int64_t total = this->size(wrap_dim("split", dim, this->dim()));
  check(size > 0 || (size == 0 && total == 0), "split: the size must be positive, got {}", size);
  std::vector<std::int64_t> sizes(total == 0 ? 0 : (total - 1) / size, size);
  sizes.push_back(total - std::ssize(sizes) * size);
  return split_with_sizes(sizes, dim);
}

std::vector<Tensor> Tensor::chunk(std::int64_t chunks, std::int64_t dim) const {
  check(chunks > 0, "chunk: the number of chunks must be positive, got {}", chunks);
  const std::int64_t total = size(wrap_dim("chunk", dim, this->dim()));
  return total == 0 ? split_with_sizes(std::vector<std::int64_t>(chunks, 0), dim)
                    : split((total - 1) / chunks + 1, dim);
}

std::vector<Tensor> Tensor::unbind(std::int64_t dim) const {
  dim = wrap_dim("unbind", dim, this->dim());
  return parts("unbind", *this, size(dim), true, [=](const Array& array, std::size_t i) {
    return array.select(dim, static_cast<std::int64_t>(i));
  });
}

Tensor Tensor::contiguous() const { return is_contiguous() ? *this : clone(); }
Tensor Tensor::clone() const { return copied("clone", *this, dtype(), device()); }
Tensor Tensor::to(DType dtype) const {
  return dtype == this->dtype() ? *this : copied("to", *this, dtype, device());
}
Tensor Tensor::to(Device device) const {
  return device == this->device() ? *this : copied("to", *this, dtype(), device);
}

}  // namespace shardgrad
