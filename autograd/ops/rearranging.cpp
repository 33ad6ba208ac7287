#include "shardgrad/autograd/ops/rearranging.h"

#include <algorithm>

#include "shardgrad/autograd/ops/creation.h"
#include "shardgrad/autograd/ops/indexing.h"
#include "shardgrad/autograd/ops/support.h"
#include "shardgrad/autograd/split/rules.h"

namespace shardgrad {

using namespace detail;

namespace {

/// `count` slices along `dim`, of which the ith is slice `place_of(i)` of `x`.
Tensor rearranged(const Tensor& x, std::int64_t dim, std::int64_t count, const auto& place_of) {
  std::vector<std::int64_t> places(count);
  for (std::int64_t i = 0; i < count; ++i) places[i] = place_of(i);
  return index_select(whole_along(x, dim), dim, from_data(places, {count}, {.device = x.device()}));
}

/// A copy even if nothing has changed, so that writing to the result never writes to `x`.
Tensor never_shared(const Tensor& result, const Tensor& x) {
  return result.is_same(x) ? x.clone() : result;
}

Tensor pad_with_value(const Tensor& x, std::int64_t dim, std::int64_t before, std::int64_t after,
                      Scalar value) {
  const auto margin = [&](std::int64_t width) {
    Shape shape = split::whole_shape(x);
    shape[dim] = width;
    return full({}, value, {.dtype = x.dtype(), .device = x.device()}).expand(shape);
  };
  return cat({margin(before), x, margin(after)}, dim);
}

Tensor pad_dimension(Tensor x, std::int64_t dim, std::int64_t before, std::int64_t after,
                     std::string_view mode, Scalar value) {
  x = whole_along(x, dim);
  const std::int64_t head = std::min<std::int64_t>(before, 0);
  const std::int64_t tail = std::min<std::int64_t>(after, 0);
  check(x.size(dim) + head >= 0 && x.size(dim) + head + tail >= 0,
        "pad: widths {} and {} cut more than dimension {} of {} has", before, after, dim,
        x.shape());
  if ((mode == "constant" || mode == "circular") && head + tail < 0)
    return pad_dimension(x.slice(dim, -head, x.size(dim) + tail), dim, before - head, after - tail,
                         mode, value);
  if (mode == "constant") return pad_with_value(x, dim, before, after, value);

  const std::int64_t size = x.size(dim);
  const std::int64_t last = size - 1;
  const std::int64_t widest = std::max(before, after);
  check(mode == "replicate" ? size > 0 : widest <= (mode == "reflect" ? last : size),
        "pad: dimension {} of {} is too short for a width of {} in mode '{}'", dim, x.shape(),
        widest, mode);
  return rearranged(x, dim, before + size + after, [&](std::int64_t i) {
    const std::int64_t place = i - before;
    if (mode == "reflect") return last - std::abs(last - std::abs(place));
    return mode == "circular" ? (place + size) % size : std::clamp<std::int64_t>(place, 0, last);
  });
}

}  // namespace

Tensor ops::flip(const Tensor& x, const Dims& dims) {
  Tensor result = x;
  for (const std::int64_t dim : distinct_dims("flip", dims, x.dim())) {
    const std::int64_t size = split::whole_shape(x)[dim];
    result = rearranged(result, dim, size, [=](std::int64_t i) { return size - 1 - i; });
  }
  return never_shared(result.is_same(x) ? result : split_like(result, x), x);
}

Tensor ops::repeat(const Tensor& x, const Shape& times) {
  check(times.size() >= x.dim(), "repeat: needs a count for each dimension of {}, got {}",
        x.shape(), times);
  check_sizes("repeat", times);
  Tensor result = x;
  while (result.dim() < times.size()) result = result.unsqueeze(0);
  // Repeating the last dimension copies elements one by one, which is slow, so it is done first,
  // while the tensor is still small.
  for (std::int64_t dim = times.size() - 1; dim >= 0; --dim) {
    if (times[dim] == 1 && dim > 0) continue;  // dimension 0 always runs, so the result is a copy
    const std::int64_t size = split::whole_shape(result)[dim];
    check_sizes("repeat", {size, times[dim]});
    result = rearranged(result, dim, size * times[dim], [=](std::int64_t i) { return i % size; });
  }
  return never_shared(result, x);
}

Tensor ops::pad(const Tensor& x, const std::vector<std::int64_t>& widths, std::string_view mode,
                Scalar value) {
  check(mode == "constant" || mode == "reflect" || mode == "replicate" || mode == "circular",
        "pad: the mode must be 'constant', 'reflect', 'replicate' or 'circular', got '{}'", mode);
  check(mode == "constant" || value.as<double>() == 0, "pad: mode '{}' takes no value", mode);
  check(widths.size() % 2 == 0 && std::ssize(widths) <= 2 * x.dim(),
        "pad: needs two widths for each of the last dimensions of {}, got {}", x.shape(),
        widths.size());
  check_fits("pad", value, x.dtype());
  Tensor result = x;
  for (std::int64_t pair = 0; 2 * pair < std::ssize(widths); ++pair) {
    const std::int64_t before = widths[2 * pair];
    const std::int64_t after = widths[2 * pair + 1];
    check(std::max(before, after) < std::int64_t{1} << 40, "pad: widths {} and {} are too large",
          before, after);
    if (before != 0 || after != 0)
      result = pad_dimension(result, x.dim() - 1 - pair, before, after, mode, value);
  }
  return never_shared(result, x);
}

}  // namespace shardgrad
