#include "grading/checks.h"

#include <cmath>
#include <limits>

#include "mixed_precision.h"

namespace {

using namespace course;

constexpr double infinity = std::numeric_limits<double>::infinity();
constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();

void expect_rounding(Format format, double x, double due) {
  for (const double sign : {1, -1}) {
    const double yours = round_to(format, sign * x);
    if (yours == sign * due || (std::isnan(yours) && std::isnan(due))) continue;
    throw sg::Error(fmt::format("in the format {{{}, {}}}, {} rounds to {}, and not to {}",
                                format.exponent_bits, format.fraction_bits, sign * x, sign * due,
                                yours));
  }
}

/// Tries the numbers at and around the ties, for each of these powers of two.
void compare_with_library(Format format, sg::DType dtype, int lowest, int highest) {
  const double half = std::ldexp(0.5, -format.fraction_bits);
  std::vector<float> values;
  for (int exponent = lowest; exponent <= highest; ++exponent)
    for (const double fraction : {1.0, 1 + half, 1 + 1.01 * half, 1 + 2.99 * half, 1 + 3 * half,
                                  1.25, 1.5, 1.7, 2 - 1.01 * half, 2 - half})
      values.push_back(static_cast<float>(std::ldexp(fraction, exponent)));
  const std::vector<double> due = sg::from_data(values).to(dtype).to_vector<double>();
  for (std::size_t i = 0; i < values.size(); ++i) expect_rounding(format, values[i], due[i]);
}

/// The doubles next to a tie. A first rounding to float would make ties of them.
void check_beside_ties(Format format) {
  const auto expect_between = [format](double below, double tie, double above) {
    expect_rounding(format, std::nextafter(tie, 0), below);
    expect_rounding(format, std::nextafter(tie, infinity), above);
  };
  const double spacing = std::ldexp(1, -format.fraction_bits);
  for (const double below : {1.0, 1 + spacing})
    expect_between(below, below + spacing / 2, below + spacing);
  const double highest_power = std::ldexp(0.5, 1 << (format.exponent_bits - 1));
  const double smallest = 2 * spacing / highest_power;
  expect_between(0, smallest / 2, smallest);
  expect_between((2 - spacing) * highest_power, (2 - spacing / 2) * highest_power, infinity);
}

void check_round() {
  compare_with_library({5, 10}, sg::float16, -27, 17);
  compare_with_library({8, 7}, sg::bfloat16, -126, 127);
  for (const double same : {0.0, infinity, not_a_number}) expect_rounding({5, 10}, same, same);
  expect_rounding({8, 23}, 0.1, 0.1F);

  // This format has 0.0625, 0.125, ..., 0.5, 0.625, ..., 1, 1.25, ..., 8, 10, 12 and 14.
  const std::vector<std::pair<double, double>> tiny{
      {1e-300, 0},  {0.03125, 0}, {0.04, 0.0625}, {0.09375, 0.125},
      {0.24, 0.25}, {1.125, 1},   {1.375, 1.5},   {7.6, 8},
      {13, 12},     {14.9, 14},   {15, infinity}, {1e300, infinity}};
  for (const auto& [x, due] : tiny) expect_rounding({3, 2}, x, due);
  for (const Format format : {Format{5, 10}, {8, 7}, {8, 23}, {3, 2}, {2, 1}})
    check_beside_ties(format);
}

Tensors copies_of(const Tensors& tensors) {
  Tensors copies;
  for (const Tensor& tensor : tensors) copies.push_back(tensor.detach().clone());
  return copies;
}

void expect_unchanged(const Tensors& parameters, const Tensors& before, const std::string& when) {
  for (std::size_t i = 0; i < before.size(); ++i)
    expect_close(parameters[i], before[i], fmt::format("{}, parameter {}", when, i), 0);
}

Tensor forward_watching_saved(sg::DType dtype, const Network& network, const Tensor& x) {
  const sg::SavedTensorHooks hooks([dtype](const Tensor& saved) {
    expect(!saved.defined() || saved.dtype() == dtype,
           fmt::format("in {}, an op saved a tensor of another type", to_string(dtype)));
    return [kept = saved.defined() ? saved.detach() : saved] { return kept; };
  });
  return forward_in(dtype, network, x);
}

void check_forward() {
  for (const auto& [dtype, tolerance] :
       {std::pair{sg::float16, 0.01}, {sg::bfloat16, 0.06}, {sg::float32, 1e-4}})
    for (const std::int64_t depth : {1, 3}) {
      const auto network = make_network(depth, 12);
      const Tensors parameters = network.parameters();
      const Tensors before = copies_of(parameters);
      const Tensor x = pattern({7, 12});
      const std::string in = "in " + to_string(dtype);

      const Tensor output = forward_watching_saved(dtype, *network, x);
      expect_unchanged(network.parameters(), before, "after forward " + in);
      const Tensor exact = network->forward(x);
      expect_close(output, exact, "the output " + in, tolerance);
      expect(sg::all(output.to(dtype).to(sg::float32) == output).item<bool>(),
             "the output has more digits than it could have " + in);
      expect(output.requires_grad(), "the output is not connected to the parameters");
      loss_of(output).backward();
      const Tensors due = sg::autograd::grad({loss_of(exact)}, parameters);
      for (std::size_t i = 0; i < due.size(); ++i)
        expect_close(parameters[i].grad(), due[i],
                     fmt::format("the gradient of parameter {} {}", i, in), tolerance);
    }
}

/// Parameters 0, 2 and 3 have gradients of about `size`, and parameter 1 has none.
Tensors with_gradients(double size) {
  Tensors parameters{sg::ones({2, 3}), sg::ones({4}), sg::ones({1}), sg::ones({37})};
  for (const Tensor& parameter : parameters) parameter.requires_grad_();
  for (const int i : {0, 2, 3})
    parameters[i].set_grad((pattern(parameters[i].shape(), i) / 4 + 0.75) * size);
  return parameters;
}

void check_unscale() {
  // The large gradients are finite, though their sum or norm in float32 would not be.
  for (const auto& [size, scale] : {std::pair{-1.0, 1024.0}, {0.0, 8.0}, {1e6, 0.5}, {1e38, 2.0}}) {
    const Tensors parameters = with_gradients(size);
    const Tensors due = with_gradients(size / scale);
    expect(unscale(parameters, scale),
           fmt::format("gradients of about {} are finite, but unscale returned false", size));
    for (const int i : {0, 2, 3})
      expect_close(parameters[i].grad(), due[i].grad(), fmt::format("gradient {}", i));
    expect(!parameters[1].grad().defined(), "a parameter that had no gradient has one now");
    expect_unchanged(parameters, due, "after unscale");
  }
  for (const double bad : {infinity, -infinity, not_a_number})
    for (const int i : {0, 2, 3})
      for (const std::int64_t element : {0, -1}) {
        const Tensors parameters = with_gradients(1);
        parameters[i].grad().view({-1})[element].fill_(bad);
        expect(!unscale(parameters, 16),
               fmt::format("gradient {} holds {}, but unscale returned true", i, bad));
      }
}

void check_adjust() {
  const std::string steps = "+++++++-++-+++-----+++";
  for (const int interval : {1, 3}) {
    LossScale scaling{.scale = 4, .interval = interval};
    const Tensor parameter = sg::zeros({1}).requires_grad_();
    sg::optim::SGD optimizer({parameter});
    sg::optim::GradScaler scaler({.init_scale = 4, .growth_interval = interval});
    for (std::size_t i = 0; i < steps.size(); ++i) {
      adjust(scaling, steps[i] == '+');
      parameter.set_grad(sg::full({1}, steps[i] == '+' ? 1 : infinity));
      scaler.step(optimizer);
      scaler.update();
      expect(
          scaling.scale == scaler.get_scale() && scaling.interval == interval,
          fmt::format("from a scale of 4 with an interval of {}, the steps {} (+ is finite) lead "
                      "to {}, and not to {}",
                      interval, steps.substr(0, i + 1), scaler.get_scale(), scaling.scale));
    }
  }
}

/// Without scaling, float16 rounds this loss's gradients to 0.
Tensor small_loss(const Tensor& output) { return loss_of(output) * 1e-8; }

void check_step() {
  const auto network = make_network(3, 12);
  const Tensors parameters = network.parameters();
  LossScale scaling{.scale = 0x1p30, .interval = 2};
  int step = 0;

  const auto expect_update = [&](double rate, double next_scale) {
    const Tensor x = pattern({7, 12}, ++step);
    const Tensors before = copies_of(parameters);
    const Tensors due = sg::autograd::grad({small_loss(network->forward(x))}, parameters);
    expect(train_step(*network, x, small_loss, rate, scaling),
           fmt::format("step {} was skipped, though its own gradients are finite", step));
    for (std::size_t i = 0; i < due.size(); ++i)
      expect_close(before[i] - parameters[i], rate * due[i],
                   fmt::format("the update of parameter {} in step {}", i, step), 0.02);
    expect(scaling.scale == next_scale, fmt::format("after step {} the scale is wrong", step));
  };
  const auto expect_skip = [&](const Loss& loss, const std::string& cause) {
    const Tensors before = copies_of(parameters);
    const double next_scale = scaling.scale / 2;
    const std::string when = fmt::format("in step {}, where {}", ++step, cause);
    expect(!train_step(*network, pattern({7, 12}), loss, 1, scaling),
           when + ", train_step should return false");
    expect_unchanged(parameters, before, when);
    expect(scaling.scale == next_scale, when + ", the scale should be halved");
  };

  expect_update(1e7, 0x1p30);
  expect_update(1e7, 0x1p31);
  expect_update(1e4, 0x1p31);  // Weights in float16 could not take so small an update.
  expect_skip(loss_of, "the loss is finite, but its gradients overflow in float16");
  expect_update(1e6, 0x1p30);
  for (const std::size_t i : {0, 3, 5}) {
    const Loss spoiled = [&](const Tensor& output) {
      return small_loss(output) + sg::sqrt(parameters[i].flatten()[0] * 0);
    };
    expect_skip(spoiled, fmt::format("only parameter {} has NaN in its gradient", i));
  }
  expect_update(1e6, 0x1p27);
}

void measure_updates() {
  fmt::print("A weight of 1 after 1000 updates of -0.0001\n");
  for (const auto& [name, format] :
       {std::pair{"float16", Format{5, 10}}, {"bfloat16", {8, 7}}, {"float32", {8, 23}}}) {
    double weight = 1;
    for (int step = 0; step < 1000; ++step) weight = round_to(format, weight - 1e-4);
    fmt::print("{:10}{:.4f}\n", name, weight);
  }
}

void measure_gradients() {
  const auto network = make_network(3, 12);
  const auto gradient = [&](sg::DType dtype, double scale) {
    const Tensor loss = small_loss(forward_in(dtype, *network, pattern({7, 12})));
    return sg::autograd::grad({loss * scale}, network.parameters())[0] / scale;
  };
  const Tensor exact = gradient(sg::float32, 1);
  const auto error = [&](sg::DType dtype, int power) {
    const double part =
        (sg::norm(gradient(dtype, std::ldexp(1, power)) - exact) / sg::norm(exact)).item();
    return std::isfinite(part) ? fmt::format("{:.2f}%", 100 * part) : "overflow";
  };
  fmt::print("\nThe error in the first weight's gradient, whose largest element is {:.1e}\n",
             sg::max(sg::abs(exact)).item());
  fmt::print("scale   float16  bfloat16\n");
  for (int power = 0; power <= 48; power += 4)
    fmt::print("2^{:<3}{:>10}{:>10}\n", power, error(sg::float16, power),
               error(sg::bfloat16, power));
}

void measure() {
  measure_updates();
  measure_gradients();
  fmt::print("\nlog2 of the scale in each step, with an interval of 4; * marks a skipped step\n");
  const auto network = make_network(3, 12);
  LossScale scaling{.scale = 0x1p20, .interval = 4};
  for (int step = 0; step < 24; ++step) {
    const double power = std::log2(scaling.scale);
    const bool taken = train_step(*network, pattern({7, 12}), loss_of, 1e-4, scaling);
    fmt::print("{}{} ", power, taken ? "" : "*");
  }
  fmt::print("\n");
}

}  // namespace

int main(int argc, char** argv) {
  return run_lesson(argc, argv,
                    {{"round", check_round},
                     {"forward", check_forward},
                     {"unscale", check_unscale},
                     {"adjust", check_adjust},
                     {"step", check_step}},
                    measure);
}
