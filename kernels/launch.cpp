#include "shardgrad/kernels/launch.h"

namespace shardgrad::kernels {

void write(const Array& from, const Sink& to) {
  to.accumulate ? map(functor::Add{}, {to.array, from}, to.array) : copy(from, to.array);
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
    } else {
      summed.push_back(dim);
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

}  // namespace shardgrad::kernels
