#pragma once

#include <functional>
#include <optional>
#include <type_traits>

#include "shardgrad/autograd/tensor.h"

// Tensors over memory that the library does not manage. For the other direction, a pointer to a
// tensor's memory, see `Tensor::data_ptr`.
namespace shardgrad {

/// How `from_blob` reads the memory, and who frees it.
struct BlobOptions {
  /// By default what the pointer's type says, or float32 for a `void*`.
  std::optional<DType> dtype;
  /// Where the memory is.
  Device device = cpu;
  /// Makes the tensor a leaf that gets a gradient.
  bool requires_grad = false;
  /// The step along each dimension, in elements and not negative. By default row-major.
  std::optional<Shape> strides;
  /// Gets the pointer when the last tensor over the memory is gone, unless `from_blob` throws.
  /// On a GPU, kernels that use the memory may still be waiting in `cuda::current_stream` then.
  std::function<void(void*)> deleter;
};

namespace detail {
/// `pointee` is the dtype that the pointer's type stands for, if any.
Tensor over_memory(void* data, std::optional<DType> pointee, const Shape& shape,
                   const BlobOptions& options);
}  // namespace detail

namespace ops {

/// A tensor over the caller's memory, without a copy. The memory must outlive the tensor, its
/// views, and any graph that has saved it; `clone()` gives a tensor that needs none of this care.
template <class T>
  requires(!std::is_const_v<T>)
Tensor from_blob(T* data, const Shape& shape, const BlobOptions& options = {}) {
  if constexpr (Element<T>) {
    return detail::over_memory(data, detail::dtype_of<T>, shape, options);
  } else if constexpr (std::is_void_v<T>) {
    return detail::over_memory(data, options.dtype.value_or(float32), shape, options);
  } else {
    return detail::over_memory(data, std::nullopt, shape, options);
  }
}

/// Says that a tensor has been written through a pointer, which the library cannot see. A backward
/// that needs the old values then throws. A sharded parameter is gathered anew, so every rank must
/// call this for such a parameter. A tensor that no op has used yet does not need the call.
void increment_version(const Tensor& tensor);

}  // namespace ops
using namespace ops;
}  // namespace shardgrad
