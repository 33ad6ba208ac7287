#pragma once

#include "shardgrad/kernels/cpu/cpu.h"
#include "shardgrad/kernels/cuda/cuda.h"
#include "shardgrad/kernels/kernels.h"

namespace shardgrad::kernels {

/// Runs a kernel on the back end of `device`. Every op reaches the CPU or a GPU through here.
template <class Kernel>
void launch(Device device, const Kernel& kernel) {
  if constexpr (detail::built_with_cuda) {
    if (device.type == DeviceType::cuda) return cuda::run(detail::Gpu::of(device), kernel);
  }
  cpu::run(kernel);
}

/// Whether oneDNN or cuDNN does every pass of this convolution on the device.
bool can_convolve(Device device, const ConvolutionProblem& problem);

// Shorthands for the commonest launches.

inline void map(functor::Any function, std::initializer_list<Operand> inputs, const Array& out) {
  launch(out.device(), Map{function, inputs, out});
}
inline void fill(const Array& out, Scalar value) { map(functor::Copy{}, {value}, out); }
/// Converts, broadcasts and crosses devices as needed.
void copy(const Array& from, const Array& to);
void write(const Array& from, const Sink& to);

Array zeros(const Shape& shape, DType dtype, Device device);
/// A contiguous copy.
Array clone(const Array& array, DType dtype);
/// These copy only if they must, and pass an undefined array through.
Array cast(const Array& array, DType dtype);
Array move_to(const Array& array, Device device);
Array contiguous(const Array& array);
Array reshape(const Array& array, const Shape& shape);

/// Sums `x` over the dimensions along which `out` would be broadcast to it.
void sum_into(const Array& x, const Sink& out);

/// Applies a `Matmul`'s activation, for a back end that did not fuse it. `out` must hold a b +
/// bias, or `pre_activation` must if that is defined.
void activate(const Matmul& kernel);
void sum_rows_of_a(const Matmul& kernel);

}  // namespace shardgrad::kernels
