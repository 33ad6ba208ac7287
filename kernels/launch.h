#pragma once

#include "shardgrad/kernels/cpu/cpu.h"
#include "shardgrad/kernels/kernels.h"

namespace shardgrad::kernels {

/// The one place where a kernel meets a back end.
template <class Kernel>
void launch(Device device, const Kernel& kernel) {
  detail::check(device.type == DeviceType::cpu, "no kernels for device {} in this build", device);
  cpu::run(kernel);
}

// Shorthands for the commonest launches.

inline void map(functor::Any function, std::initializer_list<Operand> inputs, const Array& out) {
  launch(out.device(), Map{function, inputs, out});
}
inline void fill(const Array& out, Scalar value) { map(functor::Copy{}, {value}, out); }
/// Converts and broadcasts as needed.
inline void copy(const Array& from, const Array& to) { map(functor::Copy{}, {from}, to); }
void write(const Array& from, const Sink& to);

Array zeros(const Shape& shape, DType dtype, Device device);
/// A contiguous copy.
Array clone(const Array& array, DType dtype);
/// These copy only if they must, and pass an undefined array through.
Array cast(const Array& array, DType dtype);
Array contiguous(const Array& array);
Array reshape(const Array& array, const Shape& shape);

/// Sums `x` over the dimensions along which `out` would be broadcast to it.
void sum_into(const Array& x, const Sink& out);

}  // namespace shardgrad::kernels
