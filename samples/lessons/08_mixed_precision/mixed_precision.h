#pragma once

#include "grading/lesson.h"
#include "grading/network.h"

/// A binary floating-point format by the rules of IEEE 754. float16 is {5, 10}, bfloat16 {8, 7}.
struct Format {
  int exponent_bits;  // 2 to 8
  int fraction_bits;  // 1 to 23
};

/// The number of the format that is nearest to `x`; of two, the one whose last bit is 0. What
/// rounds beyond the largest finite number becomes infinite. NaN and infinities stay as they are.
double round_to(Format format, double x);

/// What `network.forward(x)` computes, with every product and every tanh in `dtype`, so that all
/// that is saved for backward has that type. `x` and the result are float32. The parameters stay
/// as they are, in float32, and backward reaches them.
Tensor forward_in(sg::DType dtype, const course::Network& network, const Tensor& x);

/// Divides the float32 gradient of each parameter by `scale`, and returns whether all their
/// elements are finite. If not, the gradients may be left with any values. A parameter that has no
/// gradient is skipped.
bool unscale(const Tensors& parameters, double scale);

struct LossScale {
  double scale;
  int interval;        // this many good steps in a row double the scale
  int good_steps = 0;  // since the scale last changed
};

/// Notes one step. It halves the scale if the gradients were not `finite`.
void adjust(LossScale& scaling, bool finite);

/// From the network's float32 output to a float32 loss of one element.
using Loss = std::function<Tensor(const Tensor& output)>;

/// One step of plain SGD, with forward in float16 and the loss scaled by `scaling.scale`: every
/// parameter loses `rate` times its unscaled gradient. If any gradient is not finite, no parameter
/// changes. It adjusts `scaling`, and returns whether the parameters were updated. Gradients that
/// the parameters had before play no part.
bool train_step(const course::Network& network, const Tensor& x, const Loss& loss, double rate,
                LossScale& scaling);
