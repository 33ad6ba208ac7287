#include "decay.h"

#include <string>

#include "scan.h"

namespace sg = shardgrad;

namespace {

template <class T>
void scan_on_cpu(const Scan<T>& scan) {
  for (std::int64_t row = 0; row < scan.rows; ++row) {
    T sum = 0;
    for (std::int64_t step = 0; step < scan.steps; ++step) {
      const std::int64_t at = row * scan.steps + (scan.from_right ? scan.steps - 1 - step : step);
      scan.y[at] = sum = scan.x[at] + scan.rate * sum;
    }
  }
}

/// `x` must be contiguous and not empty, and its elements must be of type T.
template <class T>
sg::Tensor scan_as(const sg::Tensor& x, double rate, bool from_right) {
  sg::Tensor y = sg::empty(x.shape(), {.dtype = x.dtype(), .device = x.device()});
  const Scan<T> scan{x.data_ptr<T>(), y.data_ptr<T>(),      x.numel() / x.size(-1),
                     x.size(-1),      static_cast<T>(rate), from_right};
  if (x.device().type == sg::DeviceType::cpu) {
    scan_on_cpu(scan);
    return y;
  }
#ifdef DECAY_WITH_CUDA
  // On the library's own stream, the kernel runs after the ops that made `x`, and before any op
  // that reads `y`.
  const char* failure = scan_on_gpu(scan, sg::cuda::current_stream(x.device()));
#else
  const char* failure = "this program was built without nvcc";
#endif
  if (failure != nullptr) throw sg::Error(std::string("decayed_sum: ") + failure);
  return y;
}

/// Scans a tensor of any strides and floating dtype, by making it contiguous float or double first.
sg::Tensor scanned(const sg::Tensor& x, double rate, bool from_right) {
  if (x.numel() == 0) return x.clone();
  if (x.dtype() == sg::float64) return scan_as<double>(x.contiguous(), rate, from_right);
  return scan_as<float>(x.to(sg::float32).contiguous(), rate, from_right).to(x.dtype());
}

}  // namespace

sg::Tensor decayed_sum(const sg::Tensor& x, double rate) {
  if (x.dim() == 0 || !is_floating_point(x.dtype())) {
    throw sg::Error("decayed_sum: needs a floating-point tensor with a dimension, got " +
                    to_string(x.dtype()) + ' ' + to_string(x.shape()));
  }
  sg::autograd::Op op("decayed_sum", {x});
  // x[t] contributes to y[t] and every later y, so the gradient of x is the same scan of y's
  // gradient, from the other end.
  return op.finish(scanned(x, rate, false), [rate](sg::autograd::Backward& back) {
    back.add_grad(0, scanned(back.grad(), rate, true));
  });
}
