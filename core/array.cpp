#include "shardgrad/core/array.h"

#include <utility>

// Every view here is arithmetic on a shape, strides and an offset, which array.h explains. No
// function touches an element. Start with `transpose`, `narrow` and `expand`.
namespace shardgrad::detail {

Array::Array(const Shape& shape, DType dtype, Device device)
    : Array(released(shape, dtype, device, {})) {
  storage_->acquire();
}

Array Array::released(const Shape& shape, DType dtype, Device device, std::string absence,
                      std::shared_ptr<std::byte> borrowed) {
  check_sizes("tensor", shape);
  Array array;
  array.shape_ = shape;
  array.strides_ = contiguous_strides(shape);
  array.dtype_ = dtype;
  array.storage_ =
      std::make_shared<Storage>(array.nbytes(), device, std::move(absence), std::move(borrowed));
  return array;
}

Array Array::window(std::string absence) const {
  return released(shape_, dtype_, device(), std::move(absence), memory());
}

bool Array::is_contiguous() const {
  std::int64_t expected = 1;
  for (std::int64_t d = dim() - 1; d >= 0; --d) {
    if (size(d) != 1 && stride(d) != expected) return numel() == 0;
    expected *= size(d);
  }
  return true;
}

bool Array::repeats_elements() const {
  for (std::int64_t d = 0; d < dim(); ++d) {
    if (size(d) > 1 && stride(d) == 0) return numel() > 0;
  }
  return false;
}

bool Array::same_view(const Array& other) const {
  return storage_ == other.storage_ && offset_ == other.offset_ && dtype_ == other.dtype_ &&
         shape_ == other.shape_ && strides_ == other.strides_;
}

Array Array::as_strided(const Shape& shape, const Shape& strides, std::int64_t offset) const {
  Array result = *this;
  result.shape_ = shape;
  result.strides_ = strides;
  if (shape.numel() > 0) result.offset_ += offset;
  return result;
}

std::optional<Array> Array::try_view(const Shape& shape) const {
  if (shape.numel() != numel()) return std::nullopt;
  Shape strides = contiguous_strides(shape);
  if (is_contiguous()) return as_strided(shape, strides);

  // Work from the last dimension to the first. `run` counts old elements that lie evenly, `step`
  // apart, and that no new dimension has taken yet. Old dimensions join the run until the new size
  // divides it. If an old dimension breaks the even spacing, no strides can express the shape.
  std::int64_t old_dim = dim() - 1;
  std::int64_t run = 1;
  std::int64_t step = 1;
  for (std::int64_t d = shape.size() - 1; d >= 0; --d) {
    for (; run % shape[d] != 0; --old_dim) {
      if (run == 1) step = stride(old_dim);
      if (size(old_dim) != 1 && stride(old_dim) != run * step) return std::nullopt;
      run *= size(old_dim);
    }
    strides[d] = step;
    run /= shape[d];
    step *= shape[d];
  }
  return as_strided(shape, strides);
}

Array Array::view(const Shape& shape) const {
  std::optional<Array> result = try_view(shape);
  if (!result) {
    fail("view: {} with strides {} cannot be seen as {}; use reshape", shape_, strides_, shape);
  }
  return *std::move(result);
}

Array Array::permute(const Shape& order) const {
  Array result = *this;
  for (std::int64_t d = 0; d < dim(); ++d) {
    result.shape_[d] = size(order[d]);
    result.strides_[d] = stride(order[d]);
  }
  return result;
}

Array Array::transpose(std::int64_t a, std::int64_t b) const {
  Array result = *this;
  std::swap(result.shape_[a], result.shape_[b]);
  std::swap(result.strides_[a], result.strides_[b]);
  return result;
}

Array Array::expand(const Shape& shape) const {
  Shape strides = shape;
  for (std::int64_t d = -shape.size(); d < 0; ++d) {
    strides[d] = d >= -dim() && size(d) == shape[d] ? stride(d) : 0;
  }
  return as_strided(shape, strides);
}

Array Array::narrow(std::int64_t dim, std::int64_t start, std::int64_t count,
                    std::int64_t step) const {
  Shape shape = shape_;
  Shape strides = strides_;
  shape[dim] = count;
  if (count > 1) strides[dim] *= step;
  return as_strided(shape, strides, start * stride(dim));
}

Array Array::select(std::int64_t dim, std::int64_t index) const {
  Array result = narrow(dim, index, 1);
  result.shape_.erase(dim);
  result.strides_.erase(dim);
  return result;
}

Array Array::as_bytes() const {
  Array result = as_strided({nbytes()}, {1});
  result.offset_ *= element_size(dtype_);
  result.dtype_ = uint8;
  return result;
}

}  // namespace shardgrad::detail
