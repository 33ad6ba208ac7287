#include "shardgrad/autograd/ops/creation.h"

#include <cmath>
#include <cstring>

#include "shardgrad/autograd/ops/support.h"
#include "shardgrad/autograd/split/tag.h"

namespace shardgrad {

using namespace detail;

Literal::Literal(std::initializer_list<Literal> rows) {
  if (rows.size() > 0) shape = rows.begin()->shape;
  for (const Literal& row : rows) {
    check(row.shape == shape, "tensor: rows differ in shape: {} and {}", shape, row.shape);
    values.insert(values.end(), row.values.begin(), row.values.end());
  }
  shape.insert(0, std::ssize(rows));
}

Tensor detail::from_bytes(std::span<const std::byte> bytes, DType dtype, const Shape& shape,
                          TensorOptions options) {
  const std::int64_t count = std::ssize(bytes) / element_size(dtype);
  const Array host(infer_size("from_data", shape, count), dtype, cpu);
  if (count > 0) std::memcpy(host.bytes().data(), bytes.data(), bytes.size());
  return wrap(host)
      .to(options.dtype.value_or(dtype))
      .to(options.device)
      .requires_grad_(options.requires_grad);
}

namespace {

/// Builds a tensor from `value_at(i)`, through int64 or double so that nothing is rounded early.
Tensor generate(const Shape& shape, DType natural, TensorOptions options, const auto& value_at) {
  options.dtype = options.dtype.value_or(natural);
  const auto through = [&]<class T>(std::vector<T> values) {
    for (std::int64_t i = 0; i < std::ssize(values); ++i) values[i] = value_at(i).template as<T>();
    return from_data(values, shape, options);
  };
  return is_floating_point(natural) ? through(std::vector<double>(shape.numel()))
                                    : through(std::vector<std::int64_t>(shape.numel()));
}

}  // namespace

Tensor tensor(const Literal& values, TensorOptions options) {
  DType natural = values.values.empty() ? float32 : boolean;
  for (const Scalar& value : values.values) {
    natural = std::max(natural, value.dtype());
    if (options.dtype) check_fits("tensor", value, *options.dtype);
  }
  return generate(values.shape, natural, options, [&](std::int64_t i) { return values.values[i]; });
}

Tensor empty(const Shape& shape, TensorOptions options) {
  return wrap(Array(shape, options.dtype.value_or(float32), options.device))
      .requires_grad_(options.requires_grad);
}

Tensor full(const Shape& shape, Scalar value, TensorOptions options) {
  options.dtype = options.dtype.value_or(value.dtype());
  check_fits("full", value, *options.dtype);
  Tensor result = empty(shape, options);
  kernels::fill(array_of(result), value);
  return result;
}

Tensor zeros(const Shape& shape, TensorOptions options) { return full(shape, 0.0, options); }
Tensor ones(const Shape& shape, TensorOptions options) { return full(shape, 1.0, options); }

Tensor full_like(const Tensor& other, Scalar value) {
  const Shape& own = impl_of(other).array.shape();
  return split::with_tag(full(own, value, {.dtype = other.dtype(), .device = other.device()}),
                         split::splits_of(other));
}
Tensor zeros_like(const Tensor& other) { return full_like(other, 0); }
Tensor ones_like(const Tensor& other) { return full_like(other, 1); }

Tensor arange(Scalar end, TensorOptions options) { return arange(0, end, 1, options); }

Tensor arange(Scalar start, Scalar end, Scalar step, TensorOptions options) {
  const DType natural = std::max({int64, start.dtype(), end.dtype(), step.dtype()});
  const auto exact = [&](Scalar value) -> long double {
    return natural == int64 ? static_cast<long double>(value.as<std::int64_t>())
                            : value.as<double>();
  };
  const double steps = static_cast<double>(exact(end) - exact(start)) / step.as<double>();
  check(steps >= 0 && steps < 0x1p40, "arange: cannot go from {} to {} in steps of {}",
        start.as<double>(), end.as<double>(), step.as<double>());
  return generate({static_cast<std::int64_t>(std::ceil(steps))}, natural, options,
                  [&](std::int64_t i) -> Scalar {
                    if (natural == int64)
                      return start.as<std::int64_t>() + i * step.as<std::int64_t>();
                    return start.as<double>() + static_cast<double>(i) * step.as<double>();
                  });
}

Tensor eye(std::int64_t size, TensorOptions options) {
  Tensor result = zeros({size, size}, options);
  kernels::fill(array_of(result).as_strided({size}, {size + 1}), 1);
  return result;
}

}  // namespace shardgrad
