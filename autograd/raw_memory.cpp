#include "shardgrad/autograd/raw_memory.h"

#include <cstdint>

#include "shardgrad/autograd/tensor_impl.h"

namespace shardgrad {

using detail::check;

namespace {

/// How many elements lie between the first and the last of a tensor, those two included.
std::int64_t extent_of(const Shape& shape, const Shape& strides) {
  const auto is_negative = [](std::int64_t stride) { return stride < 0; };
  check(strides.size() == shape.size() && std::ranges::none_of(strides, is_negative),
        "from_blob: shape {} needs {} strides that are not negative, got {}", shape, shape.size(),
        strides);
  if (shape.numel() == 0) return 0;
  std::int64_t extent = 1;
  for (std::int64_t dim = 0; dim < shape.size(); ++dim) {
    std::int64_t reach = 0;
    check(!__builtin_mul_overflow(shape[dim] - 1, strides[dim], &reach) &&
              !__builtin_add_overflow(extent, reach, &extent),
          "from_blob: shape {} with strides {} reaches beyond any memory", shape, strides);
  }
  detail::check_sizes("from_blob", {extent});
  return extent;
}

}  // namespace

void* Tensor::address(DType expected) const {
  check(expected == dtype(), "data_ptr: the tensor holds {}, not {}", dtype(), expected);
  detail::check_readable(*this, true);
  const detail::Array& array = detail::array_of(*this);
  array.storage().expose();
  return array.bytes().data();
}

Tensor detail::over_memory(void* data, std::optional<DType> pointee, const Shape& shape,
                           const BlobOptions& options) {
  check(options.dtype || pointee, "from_blob: this type of pointer needs a dtype in the options");
  const DType dtype = options.dtype ? *options.dtype : *pointee;
  // A pointer to bytes may be read as any dtype.
  check(!pointee || pointee == dtype || pointee == uint8,
        "from_blob: the pointer is to {}, not {}; pass a void* if that is meant",
        pointee.value_or(dtype), dtype);
  check_sizes("from_blob", shape);
  const Shape strides = options.strides.value_or(contiguous_strides(shape));
  const std::int64_t extent = extent_of(shape, strides);
  check(data != nullptr || extent == 0, "from_blob: the pointer is null, for shape {}", shape);
  check(reinterpret_cast<std::uintptr_t>(data) % element_size(dtype) == 0,
        "from_blob: {} must be aligned to {} bytes", dtype, element_size(dtype));

  // The caller's deleter is filled in last, so that it is not called if anything here throws.
  const auto deleter = std::make_shared<std::function<void(void*)>>();
  const std::shared_ptr<std::byte> memory(static_cast<std::byte*>(data), [deleter](void* start) {
    if (*deleter) (*deleter)(start);
  });
  const Array all = Array::released({extent}, dtype, options.device, {}, memory);
  all.storage().acquire();
  Tensor tensor = wrap(all.as_strided(shape, strides)).requires_grad_(options.requires_grad);
  *deleter = options.deleter;
  return tensor;
}

void ops::increment_version(const Tensor& tensor) {
  detail::local_value(tensor).storage().bump_version();
}

}  // namespace shardgrad
