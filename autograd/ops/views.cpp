#include <algorithm>
#include <numeric>

#include "shardgrad/autograd/ops/support.h"
#include "shardgrad/autograd/split/rules.h"

namespace shardgrad {

using namespace detail;
using autograd::Backward;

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
  PureOp op(name, {x});
  return op.finish(view_of(x, array_of(x).view(shape)), [shape = x.shape()](Backward& back) {
    back.add_grad(0, back.grad().reshape(shape));
  });
}

/// The gradient of the whole without a copy, if the parts' gradients already lie in one array just
/// as the parts did. Otherwise undefined.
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
  PureOp op(name, {x});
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
  if (tagged(x))
    return split::moved(name, x, split::kept(x),
                        [&](const Tensor& own) { return copied(name, own, dtype, device); });
  PureOp op(name, {x});
  const Array out(x.shape(), dtype, device);
  kernels::copy(array_of(x), out);
  return op.finish(wrap(out), [](Backward& back) { back.add_grad(0, back.grad()); });
}

bool is_along_positions(const Tensor& x, std::int64_t dim) {
  return tagged(x) && split::is_along(x, dim) && split::of(x)->of_positions();
}

/// A slice that takes every `step`th index of the split dimension. Each rank slices its own part,
/// so this throws unless `step` divides every piece and the slice spans the whole dimension.
Tensor alternate_parts(const Tensor& x, std::int64_t start, std::int64_t end, std::int64_t step) {
  const Tag& tag = *split::of(x);
  const std::optional<Cut> cut = tag.cut.scaled(1, step);
  const bool to_the_end = end >= tag.cut.size() || (step > 1 && end == x.size(tag.dim));
  if (!cut || start < 0 || start >= step || !to_the_end)
    split::refuse("slice", x, "pick positions of a split dimension");
  return split::with_split(split::untagged(x).slice(tag.dim, start, end, step), tag.group, tag.dim,
                           *cut);
}

}  // namespace

Tensor Tensor::detach() const {
  if (const Tag* tag = split::positions_of(*this))
    return split::with_positions(split::untagged(*this).detach(), *tag);
  Tensor detached = wrap(held_array(*this));
  impl_of(detached).source = source_of(*impl_);
  impl_of(detached).stands_for_view = (impl_->base ? impl_->base : impl_)->stands_for_view;
  if (const auto& tag = impl_of(*this).tag) {
    tag->term.defined() ? split::with_term(detached, tag->group, tag->term.detach())
                        : split::with_tag(detached, tag);
  }
  return detached;
}

Tensor Tensor::view(const Shape& shape) const {
  if (tagged(*this)) return split::reshaped("view", *this, shape, &Tensor::view);
  return reshaped("view", *this, infer_size("view", shape, numel()));
}

Tensor Tensor::reshape(const Shape& shape) const {
  if (tagged(*this)) return split::reshaped("reshape", *this, shape, &Tensor::reshape);
  const Shape resolved = infer_size("reshape", shape, numel());
  if (array_of(*this).try_view(resolved)) return reshaped("reshape", *this, resolved);
  PureOp op("reshape", {*this});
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
  const Tag* tag = split::of(*this);
  if (tag == nullptr) return reshape(flat);
  if (tag->of_positions())
    return split::reshaped_positions(
        *this, [&](const Tensor& x) { return x.flatten(first, last); }, &Tensor::reshape);
  if (split::whole_shape(*this).numel() == 0) return make_whole(*this).flatten(first, last);
  const std::int64_t merged = std::clamp(tag->dim, first, last) - first;
  return split::reshaped_into("flatten", *this, flat, tag->dim - merged, &Tensor::reshape);
}

Tensor Tensor::squeeze(const Dims& dims) const {
  std::array<bool, Shape::max_dims> listed{};
  for (const std::int64_t d : dims) listed.at(wrap_dim_of("squeeze", d, *this)) = true;
  const Shape whole = split::whole_shape(*this);
  const auto goes = [&](std::int64_t d) { return whole[d] == 1 && (dims.empty() || listed.at(d)); };
  Shape kept;
  Dims gone;
  Shape fates = whole;
  for (std::int64_t d = dim() - 1; d >= 0; --d) {
    goes(d) ? gone.push_back(d) : kept.insert(0, size(d));
    fates[d] = goes(d) ? split::mixed : -kept.size();
  }
  if (!tagged(*this)) return reshaped("squeeze", *this, kept);
  // A rank's part may have other dimensions of size 1, which must stay.
  return split::moved("squeeze", *this, fates, [&](const Tensor& own) {
    return gone.empty() ? own.transpose(0, 0) : own.squeeze(gone);
  });
}

Tensor Tensor::unsqueeze(std::int64_t dim) const {
  dim = wrap_dim("unsqueeze", dim, this->dim() + 1);
  if (tagged(*this)) {
    Shape fates = split::kept(*this);
    for (std::int64_t before = 0; before < dim; ++before) --fates[before];
    return split::moved("unsqueeze", *this, fates,
                        [&](const Tensor& own) { return own.unsqueeze(dim); });
  }
  Shape longer = shape();
  longer.insert(dim, 1);
  return reshaped("unsqueeze", *this, longer);
}

Tensor Tensor::transpose(std::int64_t dim0, std::int64_t dim1) const {
  const std::int64_t a = wrap_dim_of("transpose", dim0, *this);
  const std::int64_t b = wrap_dim_of("transpose", dim1, *this);
  if (tagged(*this)) {
    Shape fates = split::kept(*this);
    if (a != b) std::swap(fates[a], fates[b]);
    return split::moved("transpose", *this, fates,
                        [&](const Tensor& own) { return own.transpose(a, b); });
  }
  PureOp op("transpose", {*this});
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
  if (tagged(*this)) {
    Shape fates;
    for (const std::int64_t place : inverse) fates.push_back(place - dim());
    return split::moved("permute", *this, fates,
                        [&](const Tensor& own) { return own.permute(dims); });
  }
  PureOp op("permute", {*this});
  return op.finish(view_of(*this, array_of(*this).permute(order)),
                   [inverse](Backward& back) { back.add_grad(0, back.grad().permute(inverse)); });
}

Tensor Tensor::expand(const Shape& shape) const {
  Shape resolved = shape;
  if (const Tag* tag = split::of(*this); tag != nullptr && dim() <= shape.size()) {
    if (tag->cut.size() == 1) return whole_along(*this, tag->dim).expand(shape);
    std::int64_t& size = resolved[tag->dim - dim()];
    if (size == tag->cut.size()) size = -1;
    if (size != -1 && size != this->size(tag->dim))
      split::refuse("expand", *this, "expand a split dimension");
  }
  if (tagged(*this))
    return split::moved("expand", *this, split::kept(*this),
                        [&](const Tensor& own) { return own.expand(resolved); });
  for (std::int64_t d = -std::min(dim(), shape.size()); d < 0; ++d) {
    if (shape[d] == -1) resolved[d] = size(d);
  }
  check_sizes("expand", resolved);
  check(broadcasts_to(this->shape(), resolved), "expand: shape {} does not broadcast to {}",
        this->shape(), shape);
  PureOp op("expand", {*this});
  return maybe_per_sample(op.finish(view_of(*this, array_of(*this).expand(resolved)),
                                    [](Backward& back) { back.add_grad(0, back.grad()); }));
}

Tensor Tensor::slice(std::int64_t dim, std::int64_t start, std::int64_t end,
                     std::int64_t step) const {
  dim = wrap_dim("slice", dim, this->dim());
  check(step > 0, "slice: the step must be positive, got {}", step);
  const auto bound = [n = size(dim)](std::int64_t i) {
    return std::clamp<std::int64_t>(i < 0 ? i + n : i, 0, n);
  };
  if (is_along_positions(*this, dim))
    return step == 1 ? split::slice_positions(*this, bound(start), bound(end))
                     : split::read_only_copy(*this).slice(dim, start, end, step);
  if (split::is_along(*this, dim)) return alternate_parts(*this, start, end, step);
  if (tagged(*this))
    return split::moved("slice", *this, split::kept(*this),
                        [&](const Tensor& own) { return own.slice(dim, start, end, step); });
  const std::int64_t first = bound(start);
  const std::int64_t count = bound(end) > first ? (bound(end) - first - 1) / step + 1 : 0;
  return parts("slice", *this, 1, count == size(dim), [=](const Array& array, std::size_t) {
    return array.narrow(dim, first, count, step);
  })[0];
}

Tensor Tensor::select(std::int64_t dim, std::int64_t index) const {
  dim = wrap_dim("select", dim, this->dim());
  const bool of_positions = is_along_positions(*this, dim);
  if (tagged(*this) && !of_positions)
    return split::moved("select", *this, split::without(*this, dim, split::indexed),
                        [&](const Tensor& own) { return own.select(dim, index); });
  check(index >= -size(dim) && index < size(dim), "select: index {} is out of range for size {}",
        index, size(dim));
  if (index < 0) index += size(dim);
  if (of_positions) return split::read_only_copy(slice(dim, index, index + 1)).select(dim, 0);
  return parts("select", *this, 1, false,
               [=](const Array& array, std::size_t) { return array.select(dim, index); })[0];
}

std::vector<Tensor> Tensor::split_with_sizes(const std::vector<std::int64_t>& sizes,
                                             std::int64_t dim) const {
  dim = wrap_dim("split", dim, this->dim());
  const bool of_positions = is_along_positions(*this, dim);
  if (split::is_along(*this, dim) && !of_positions) return split::strips("split", *this, sizes);
  if (tagged(*this) && !of_positions)
    return split::moved_apart("split", *this, split::kept(*this),
                              [&](const Tensor& own) { return own.split_with_sizes(sizes, dim); });
  std::vector<std::int64_t> starts{0};
  for (const std::int64_t length : sizes) {
    check(length >= 0 && length <= size(dim), "split: a part of size {} does not fit in {}", length,
          size(dim));
    starts.push_back(starts.back() + length);
  }
  check(starts.back() == size(dim), "split: the sizes add up to {}, not {}", starts.back(),
        size(dim));
  if (of_positions) {
    std::vector<Tensor> slices;
    slices.reserve(sizes.size());
    for (std::size_t i = 0; i < sizes.size(); ++i)
      slices.push_back(slice(dim, starts[i], starts[i + 1]));
    return slices;
  }
  return parts("split", *this, sizes.size(), true, [=](const Array& array, std::size_t i) {
    return array.narrow(dim, starts[i], starts[i + 1] - starts[i]);
  });
}

std::vector<Tensor> Tensor::split(std::int64_t size, std::int64_t dim) const {
  dim = wrap_dim("split", dim, this->dim());
  std::int64_t total = this->size(dim);
  if (const Tag* tag = split::along(*this, dim); tag != nullptr && !tag->of_positions()) {
    const Cut& cut = tag->cut;  // `size` counts in the whole tensor, if that reading fits
    if (cut.repeats() == 1 || size % (cut.size() / cut.repeats()) == 0) total = cut.size();
  }
  check(size > 0 || (size == 0 && total == 0), "split: the size must be positive, got {}", size);
  std::vector<std::int64_t> sizes(total == 0 ? 0 : (total - 1) / size, size);
  sizes.push_back(total - std::ssize(sizes) * size);
  return split_with_sizes(sizes, dim);
}

std::vector<Tensor> Tensor::chunk(std::int64_t chunks, std::int64_t dim) const {
  check(chunks > 0, "chunk: the number of chunks must be positive, got {}", chunks);
  dim = wrap_dim("chunk", dim, this->dim());
  const std::int64_t total = split::whole_shape(*this)[dim];
  if (const Tag* tag = split::along(*this, dim);
      tag != nullptr && !tag->of_positions() && tag->cut.repeats() % chunks != 0)
    split::refuse("chunk", split::in_context(*this) ? split::untagged(*this) : *this,
                  "cut across the ranks' parts (use a layer for each piece)");
  return total == 0 ? split_with_sizes(std::vector<std::int64_t>(chunks, 0), dim)
                    : split((total - 1) / chunks + 1, dim);
}

std::vector<Tensor> Tensor::unbind(std::int64_t dim) const {
  dim = wrap_dim("unbind", dim, this->dim());
  if (is_along_positions(*this, dim)) return split::read_only_copy(*this).unbind(dim);
  if (tagged(*this))
    return split::moved_apart("unbind", *this, split::without(*this, dim, split::indexed),
                              [&](const Tensor& own) { return own.unbind(dim); });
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
