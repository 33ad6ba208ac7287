// Sixteen bits lose small updates and small gradients. Master weights save the first, and loss
// scaling the second.

#include "lesson.h"

// Exercise: the weights stay float32, and only the product's operands are rounded.
Tensor forward_in(sg::DType dtype, const Network& network, Tensor x) {
  for (const auto& layer : *network.layers)
    x = sg::tanh(sg::linear(x.to(dtype), layer->weight.to(dtype), layer->bias.to(dtype)));
  return x.to(sg::float32);
}

struct LossScale {
  // Exercise: undo the scaling, and say whether the step may be taken. If anything overflowed,
  // halve the scale; after four good steps in a row, double it.
  bool unscale(const Tensors& parameters) {
    bool finite = true;
    for (const Tensor& parameter : parameters)
      finite = sg::all(isfinite(parameter.grad().div_(scale))).item<bool>() && finite;
    good_steps = finite ? good_steps + 1 : 0;
    if (!finite) scale /= 2;
    if (good_steps == 4) {
      scale *= 2;
      good_steps = 0;
    }
    return finite;
  }

  double scale;
  int good_steps = 0;
};

void show_lost_updates() {
  for (const sg::DType dtype : {sg::float16, sg::bfloat16, sg::float32}) {
    const Tensor weight = sg::ones({}, {.dtype = dtype});
    for (int step = 0; step < 100; ++step) weight -= 1e-4;
    fmt::print("1 - 100 x 0.0001 in {:9}= {:.4f}\n", to_string(dtype), weight.item());
  }
}

void show_lost_gradients() {
  const auto gradient = [](sg::DType dtype, double scale) {
    const auto network = make_network();
    (loss_of(forward_in(dtype, *network, make_batch(8))) * 1e-6 * scale).backward();
    return network.parameters()[0].grad() / scale;
  };
  const Tensor exact = gradient(sg::float32, 1);
  const auto error = [&](const char* name, const Tensor& rounded) {
    const double relative = (sg::norm(rounded - exact) / sg::norm(exact)).item();
    fmt::print("error of a small gradient in {:20}{:6.1f}%\n", name, 100 * relative);
    return relative;
  };
  error("bfloat16", gradient(sg::bfloat16, 1));
  expect(error("float16", gradient(sg::float16, 1)) > 0.5, "float16 underflows");
  expect(error("float16, scaled", gradient(sg::float16, 0x1p24)) < 0.01, "scaling rescues it");
}

void follow_the_library() {
  const auto yours = make_network();
  const auto theirs = make_network();
  sg::optim::SGD your_optimizer(yours.parameters(), {.lr = 0.01});
  sg::optim::SGD their_optimizer(theirs.parameters(), {.lr = 0.01});
  LossScale scaling{.scale = 0x1p18};
  sg::optim::GradScaler scaler({.init_scale = scaling.scale, .growth_interval = 4});
  for (int step = 1; step <= 12; ++step) {
    your_optimizer.zero_grad();
    (loss_of(forward_in(sg::float16, *yours, make_batch(8))) * scaling.scale).backward();
    const bool taken = scaling.unscale(yours.parameters());
    if (taken) your_optimizer.step();
    fmt::print("step {:2} {:8} next scale {}\n", step, taken ? "taken," : "skipped,",
               scaling.scale);

    their_optimizer.zero_grad();
    scaler.scale(loss_of(forward_in(sg::float16, *theirs, make_batch(8)))).backward();
    scaler.step(their_optimizer);
    scaler.update();
    expect(scaling.scale == scaler.get_scale(), "the scale follows GradScaler's");
  }
  expect_close(yours.parameters()[0], theirs.parameters()[0], "the weight");
}

int main() {
  return grade(1, [](ProcessGroup& /*world*/) {
    show_lost_updates();
    show_lost_gradients();
    follow_the_library();
  });
}
