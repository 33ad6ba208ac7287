#include "shardgrad/kernels/launch.h"

#include "shardgrad/kernels/same_bits.h"

namespace shardgrad::kernels {

namespace {

bool share_memory(Device a, Device b) {
  return a == b || (a.type == DeviceType::cpu && b.type == DeviceType::cpu);
}

/// Between contiguous arrays of one dtype and size, at least one of them on a GPU.
void transfer(const Array& from, const Array& to) {
  using detail::Gpu;
  if (to.numel() == 0) return;
  if (from.device().type == DeviceType::cpu)
    return Gpu::of(to.device()).upload(from.bytes(), to.bytes().data());
  if (to.device().type == DeviceType::cpu)
    return Gpu::of(from.device()).download(from.bytes().data(), to.bytes());
  Gpu& target = Gpu::of(to.device());
  Gpu::of(from.device()).copy_to(target, from.bytes(), to.bytes().data());
}

}  // namespace

bool can_convolve(Device device, const ConvolutionProblem& problem) {
  if (problem.dtype == float64 || problem.x_shape().numel() == 0 || problem.out_channels == 0)
    return false;
  if constexpr (detail::built_with_cuda) {
    if (device.type == DeviceType::cuda)
      return cuda::cudnn_objection(detail::Gpu::of(device), problem).empty();
  }
  return !same_bits_asked();  // oneDNN's sums depend on its threads
}

void copy(const Array& from, const Array& to) {
  if (share_memory(from.device(), to.device())) return map(functor::Copy{}, {from}, to);
  if (from.dtype() == to.dtype() && from.shape() == to.shape() && to.is_contiguous())
    return transfer(contiguous(from), to);
  copy(move_to(from, to.device()), to);
}

void write(const Array& from, const Sink& to) {
  if (!to.accumulate) return copy(from, to.array);
  map(functor::Add{}, {to.array, move_to(from, to.array.device())}, to.array);
}

Array move_to(const Array& array, Device device) {
  if (!array.defined() || array.device() == device) return array;
  Array moved(array.shape(), array.dtype(), device);
  copy(array, moved);
  return moved;
}

Array zeros(const Shape& shape, DType dtype, Device device) {
  Array out(shape, dtype, device);
  fill(out, 0);
  return out;
}

Array clone(const Array& array, DType dtype) {
  Array out(array.shape(), dtype, array.device());
  copy(array, out);
  return out;
}

Array cast(const Array& array, DType dtype) {
  return !array.defined() || array.dtype() == dtype ? array : clone(array, dtype);
}

Array contiguous(const Array& array) {
  return !array.defined() || array.is_contiguous() ? array : clone(array, array.dtype());
}

Array reshape(const Array& array, const Shape& shape) {
  std::optional<Array> view = array.try_view(shape);
  return view ? *std::move(view) : contiguous(array).view(shape);
}

void sum_into(const Array& x, const Sink& out) {
  // Bring the summed dimensions together, after the kept ones that precede the first of them.
  Shape before;
  Shape summed;
  Shape after;
  for (std::int64_t dim = 0; dim < x.dim(); ++dim) {
    if (x.size(dim) == 1) continue;
    const std::int64_t from_end = dim - x.dim();
    const bool kept = from_end >= -out.array.dim() && out.array.size(from_end) != 1;
    if (kept) {
      (summed.empty() ? before : after).push_back(dim);
    } else if (after.empty()) {
      summed.push_back(dim);
    } else {
      // Kept dimensions lie between summed ones, as an image's channels do. Two sums are quicker
      // than a transposed copy.
      Shape shape = x.shape();
      for (const std::int64_t earlier : summed) shape[earlier] = 1;
      const Array partial(shape, detail::compute_type(std::max(x.dtype(), out.array.dtype())),
                          x.device());
      sum_into(x, {partial});
      return sum_into(partial, out);
    }
  }
  Shape sizes;
  Shape strides;
  Shape grouped;
  for (const Shape& group : {before, summed, after}) {
    grouped.push_back(1);
    for (const std::int64_t dim : group) {
      sizes.push_back(x.size(dim));
      strides.push_back(x.stride(dim));
      grouped[-1] *= x.size(dim);
    }
  }
  launch(x.device(), Sum{contiguous(x.as_strided(sizes, strides)).view(grouped), out});
}

void activate(const Matmul& kernel) {
  const Array& out = kernel.out.array;
  const Array& sums = kernel.pre_activation.defined() ? kernel.pre_activation : out;
  if (kernel.activation == Epilogue::relu) map(functor::Relu{}, {sums}, out);
  if (kernel.activation == Epilogue::gelu_tanh) map(functor::GeluTanh{}, {sums}, out);
}

void sum_rows_of_a(const Matmul& kernel) {
  if (kernel.a_row_sums.array.defined()) sum_into(kernel.a.transpose(0, 1), kernel.a_row_sums);
}

}  // namespace shardgrad::kernels
