#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string>

#include "shardgrad/autograd/raw_memory.h"
#include "shardgrad/core/cuda.h"
#include "shardgrad/core/error.h"

struct DLManagedTensor;

// Exchanges tensors with other libraries, without a copy. These functions are templates so that
// only a program that calls them needs <dlpack/dlpack.h>.
namespace shardgrad {
namespace detail {

/// DLPack's numbers for its kinds of element, in the order of `DType`, and for its devices.
inline constexpr std::array<std::uint8_t, 8> dlpack_codes{6, 1, 0, 0, 2, 4, 2, 2};
inline constexpr int dlpack_cpu = 1;
inline constexpr int dlpack_cuda = 2;

inline DType dtype_from_dlpack(int code, int bits, int lanes) {
  for (std::size_t i = 0; i < dlpack_codes.size(); ++i) {
    const auto dtype = static_cast<DType>(i);
    if (code == dlpack_codes[i] && bits == 8 * element_size(dtype) && lanes == 1) return dtype;
  }
  throw Error("from_dlpack: no dtype has code " + std::to_string(code) + ", " +
              std::to_string(bits) + " bits and " + std::to_string(lanes) + " lanes");
}

}  // namespace detail

namespace ops {

/// Lends the elements of `x`, without its history, to another library. They stay alive until the
/// receiver calls the deleter. On a GPU it first waits for them to be computed.
template <class Managed = DLManagedTensor>
Managed* to_dlpack(const Tensor& x) {
  struct Loan {
    Tensor tensor;
    Shape shape = tensor.shape();
    Shape strides = tensor.strides();
    Managed managed{};  // NOLINT(bugprone-invalid-enum-default-initialization): set below
  };
  const bool on_gpu = x.device().type == DeviceType::cuda;
  if (on_gpu) cuda::synchronize(x.device());
  std::unique_ptr<Loan> loan(new Loan{x.detach()});
  auto& out = loan->managed.dl_tensor;
  out.data = x.data_ptr();
  out.device.device_type = static_cast<decltype(out.device.device_type)>(
      on_gpu ? detail::dlpack_cuda : detail::dlpack_cpu);
  out.device.device_id = on_gpu ? x.device().index : 0;
  out.ndim = static_cast<int>(x.dim());
  out.dtype = {detail::dlpack_codes[static_cast<std::size_t>(x.dtype())],
               static_cast<std::uint8_t>(8 * element_size(x.dtype())), 1};
  out.shape = const_cast<std::int64_t*>(loan->shape.begin());
  out.strides = const_cast<std::int64_t*>(loan->strides.begin());
  loan->managed.manager_ctx = loan.get();
  loan->managed.deleter = [](Managed* self) { delete static_cast<Loan*>(self->manager_ctx); };
  return &loan.release()->managed;
}

/// A tensor over another library's memory. It takes ownership of `managed`, unless it throws. On a
/// GPU, the sender must have finished writing.
template <class Managed>
Tensor from_dlpack(Managed* managed) {
  if (managed == nullptr) throw Error("from_dlpack: the pointer is null");
  const auto& in = managed->dl_tensor;
  const int device = in.device.device_type;
  if (device != detail::dlpack_cpu && device != detail::dlpack_cuda)
    throw Error("from_dlpack: needs the CPU or CUDA, got device type " + std::to_string(device));
  BlobOptions options{
      .dtype = detail::dtype_from_dlpack(in.dtype.code, in.dtype.bits, in.dtype.lanes),
      .device = device == detail::dlpack_cuda ? cuda::device(in.device.device_id) : cpu,
      .strides = in.strides ? std::optional(Shape(in.strides, in.strides + in.ndim)) : std::nullopt,
      .deleter = [managed](void* /*data*/) {
        if (managed->deleter) managed->deleter(managed);
      }};
  return from_blob(static_cast<std::byte*>(in.data) + in.byte_offset,
                   Shape(in.shape, in.shape + in.ndim), options);
}

}  // namespace ops
using namespace ops;
}  // namespace shardgrad
