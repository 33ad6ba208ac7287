// The handout is docs/course/08_mixed_precision.md, and mixed_precision.h says what each function
// must do.

#include "mixed_precision.h"

#include <algorithm>
#include <cmath>

double round_to(Format format, double x) {
  // BEGIN SOLUTION
  if (x == 0 || !std::isfinite(x)) return x;
  const int highest = (1 << (format.exponent_bits - 1)) - 1;
  const int exponent = std::max(std::ilogb(x), 1 - highest);
  const double spacing = std::ldexp(1.0, exponent - format.fraction_bits);
  const double rounded = std::nearbyint(x / spacing) * spacing;
  return std::abs(rounded) < std::ldexp(2.0, highest) ? rounded : std::copysign(HUGE_VAL, x);
  // END SOLUTION
}

Tensor forward_in(sg::DType dtype, const course::Network& network, const Tensor& x) {
  // BEGIN SOLUTION
  Tensor h = x.to(dtype);
  for (const auto& layer : *network.layers)
    h = sg::tanh(sg::linear(h, layer->weight.to(dtype), layer->bias.to(dtype)));
  return h.to(sg::float32);
  // END SOLUTION
}

bool unscale(const Tensors& parameters, double scale) {
  // BEGIN SOLUTION
  bool finite = true;
  for (const Tensor& parameter : parameters) {
    const Tensor grad = parameter.grad();
    if (!grad.defined()) continue;
    grad /= scale;
    finite = finite && sg::all(sg::isfinite(grad)).item<bool>();
  }
  return finite;
  // END SOLUTION
}

void adjust(LossScale& scaling, bool finite) {
  // BEGIN SOLUTION
  if (finite && ++scaling.good_steps < scaling.interval) return;
  scaling.scale *= finite ? 2 : 0.5;
  scaling.good_steps = 0;
  // END SOLUTION
}

bool train_step(const course::Network& network, const Tensor& x, const Loss& loss, double rate,
                LossScale& scaling) {
  // BEGIN SOLUTION
  network.zero_grad();
  (loss(forward_in(sg::float16, network, x)) * scaling.scale).backward();
  const bool finite = unscale(network.parameters(), scaling.scale);
  adjust(scaling, finite);
  if (!finite) return false;
  const sg::NoGrad no_grad;
  for (const Tensor& parameter : network.parameters()) parameter -= rate * parameter.grad();
  return true;
  // END SOLUTION
}
