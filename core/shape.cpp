#include "shardgrad/core/shape.h"

#include <ostream>

#include "shardgrad/core/check.h"

namespace shardgrad {

void Shape::insert(std::int64_t index, std::int64_t size) {
  push_back(size);
  std::rotate(sizes_.begin() + position(index), sizes_.begin() + count_ - 1,
              sizes_.begin() + count_);
}

void Shape::erase(std::int64_t index) {
  std::shift_left(sizes_.begin() + position(index), sizes_.begin() + count_, 1);
  --count_;
}

void Shape::throw_too_long() const {
  detail::fail("shape: a tensor has at most {} dimensions: cannot add one to {}", max_dims, *this);
}

void Shape::throw_out_of_range(std::int64_t index) const {
  detail::fail("shape: dimension {} is out of range for {}", index, *this);
}

std::string to_string(const Shape& shape) {
  std::string text;
  for (const std::int64_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return '[' + text + ']';
}

std::ostream& operator<<(std::ostream& stream, const Shape& shape) {
  return stream << to_string(shape);
}

namespace detail {

std::int64_t wrap_dim(const char* op, std::int64_t dim, std::int64_t dims) {
  check(dim >= -dims && dim < dims, "{}: dimension {} is out of range for {} dimensions", op, dim,
        dims);
  return dim < 0 ? dim + dims : dim;
}

Shape broadcast_shapes(const char* op, const Shape& a, const Shape& b) {
  Shape result = a.size() >= b.size() ? a : b;
  for (std::int64_t dim = -std::min(a.size(), b.size()); dim < 0; ++dim) {
    check(a[dim] == b[dim] || a[dim] == 1 || b[dim] == 1, "{}: shapes do not broadcast: {} and {}",
          op, a, b);
    result[dim] = a[dim] == 1 ? b[dim] : a[dim];
  }
  return result;
}

bool broadcasts_to(const Shape& from, const Shape& to) {
  if (from.size() > to.size()) return false;
  return std::equal(from.begin(), from.end(), to.end() - from.size(),
                    [](std::int64_t a, std::int64_t b) { return a == b || a == 1; });
}

Shape contiguous_strides(const Shape& shape) {
  Shape strides = shape;
  std::int64_t step = 1;
  for (std::int64_t dim = shape.size() - 1; dim >= 0; --dim) {
    strides[dim] = step;
    step *= std::max<std::int64_t>(shape[dim], 1);
  }
  return strides;
}

Shape infer_size(const char* op, Shape shape, std::int64_t numel) {
  const Shape asked = shape;
  const std::int64_t open = std::ranges::find(shape, -1) - shape.begin();
  check(std::ranges::count(shape, -1) <= 1, "{}: only one size can be -1: {}", op, asked);
  if (open < shape.size()) shape[open] = 1;
  check_sizes(op, shape);
  if (open < shape.size()) {
    check(shape.numel() != 0, "{}: -1 could be any size in {}", op, asked);
    shape[open] = numel / shape.numel();
  }
  check(shape.numel() == numel, "{}: shape {} does not hold {} elements", op, asked, numel);
  return shape;
}

void check_sizes(const char* op, const Shape& shape) {
  std::int64_t bound = 16;  // the widest element, twice over for rounding
  for (const std::int64_t size : shape) {
    check(size >= 0, "{}: sizes cannot be negative: {}", op, shape);
    check(!__builtin_mul_overflow(bound, std::max<std::int64_t>(size, 1), &bound),
          "{}: too many elements: {}", op, shape);
  }
}

}  // namespace detail
}  // namespace shardgrad
