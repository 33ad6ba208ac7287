#include "grading/checks.h"

#include <algorithm>
#include <array>
#include <atomic>

#include "data_parallel.h"
#include "grading/network.h"

namespace {

using namespace course;

constexpr int most_devices = 8;
constexpr std::int64_t inputs = 6;
constexpr std::int64_t outputs = 4;

/// Floats for each device.
using Counts = std::array<std::int64_t, most_devices>;
std::array<std::atomic<std::int64_t>, most_devices> floats_sent, floats_received;

void reset_traffic() {
  for (int device = 0; device < most_devices; ++device)
    floats_sent.at(device) = floats_received.at(device) = 0;
}

/// Checks what each device has received from device 0 and sent to it, and starts counting anew.
void expect_traffic(Counts received, Counts sent, const std::string& when) {
  received[0] = sent[0] = 0;
  for (int device = 1; device < most_devices; ++device) {
    received[0] += sent.at(device);
    sent[0] += received.at(device);
  }
  for (int device = most_devices - 1; device >= 0; --device)
    expect(floats_received.at(device) == received.at(device) &&
               floats_sent.at(device) == sent.at(device),
           fmt::format("{}, device {} received {} floats and sent {} through copy_to; it should "
                       "receive {} and send {}",
                       when, device, floats_received.at(device).load(),
                       floats_sent.at(device).load(), received.at(device), sent.at(device)));
  reset_traffic();
}

void expect_on(const Tensor& tensor, int device, const std::string& what) {
  expect(tensor.defined(), what + " is undefined");
  expect(tensor.device().index == device, fmt::format("{} is on device {}, and should be on {}",
                                                      what, tensor.device().index, device));
}

void expect_history(const Tensor& tensor, const std::string& what) {
  expect(tensor.requires_grad(), what + " has no history: use carry, and detach nothing");
}

void expect_gradient(const Tensor& leaf, const Tensor& expected, const std::string& what) {
  expect(leaf.grad().defined(), what + " is undefined: use carry, and detach nothing");
  expect_close(leaf.grad(), expected, what);
}

/// A copy within one device is no traffic, so it is noticed by its address.
void expect_not_copied(const Tensor& tensor, const Tensor& original, const std::string& what) {
  expect(tensor.data_ptr<float>() == original.data_ptr<float>(),
         what + " is a copy, but a tensor that is on its device already should not be copied");
}

/// Dealing the samples out like cards gives each device as many as its share has.
Counts share_lengths(std::int64_t samples, int devices) {
  Counts lengths{};
  for (std::int64_t sample = 0; sample < samples; ++sample) ++lengths.at(sample % devices);
  return lengths;
}

struct Case {
  std::int64_t samples;
  int devices;

  std::string name() const { return fmt::format("{} samples on {} devices", samples, devices); }
};

constexpr std::array<Case, 8> cases{
    {{5, 1}, {6, 2}, {7, 3}, {9, 4}, {6, 5}, {3, 5}, {1, 2}, {19, 8}}};

Tensors make_weights(std::int64_t hidden) {
  Tensors weights{pattern({hidden, inputs}, 1) / 2, pattern({hidden}, 2),
                  pattern({outputs, hidden}, 3) / 2, pattern({outputs}, 4)};
  for (const Tensor& weight : weights) weight.requires_grad_();
  return weights;
}

Tensor two_layers(const Tensors& weights, const Tensor& samples) {
  const Tensor hidden = sg::tanh(sg::linear(samples, weights.at(0), weights.at(1)));
  return sg::linear(hidden, weights.at(2), weights.at(3));
}

void check_carry() {
  for (const auto& [from, to] : {std::pair(0, 2), std::pair(3, 0), std::pair(2, 2)}) {
    const std::string trip = fmt::format("carrying 15 floats from device {} to {}", from, to);
    Counts away{};
    if (from != to) away.at(from + to) = 15;
    const Counts received = from == 0 ? away : Counts{};
    const Counts sent = from == 0 ? Counts{} : away;

    const Tensor x = pattern({3, 5}).to(sg::Device{.index = from}).requires_grad_();
    const Tensor carried = carry(x, to);
    expect_on(carried, to, "the result of " + trip);
    expect_close(carried, pattern({3, 5}), "the result of " + trip);
    expect(carried.requires_grad(),
           "the result of " + trip + " has no history, so backward cannot pass through it");
    if (from == to) expect_not_copied(carried, x, "the result of " + trip);
    expect_traffic(received, sent, "in " + trip);

    carried.backward(pattern({3, 5}, 1).to(sg::Device{.index = to}));
    expect_close(x.grad(), pattern({3, 5}, 1), "the gradient after " + trip);
    expect_traffic(sent, received, "in the backward of " + trip);
  }
}

void check_scatter() {
  for (const Case& each : cases) {
    const Tensor batch = pattern({each.samples, inputs}).requires_grad_();
    const Tensors shares = scatter(batch, each.devices);
    const std::int64_t used = std::min<std::int64_t>(each.samples, each.devices);
    expect(std::ssize(shares) == used,
           fmt::format("{} make {} shares, and should make {}", each.name(), shares.size(), used));

    const Counts lengths = share_lengths(each.samples, each.devices);
    Counts floats{};
    Tensors at_home;
    for (int device = 0; device < used; ++device) {
      const std::string what = fmt::format("share {} of {}", device, each.name());
      expect_on(shares[device], device, what);
      expect(shares[device].size(0) == lengths.at(device),
             fmt::format("{} has {} rows, and should have {}", what, shares[device].size(0),
                         lengths.at(device)));
      expect_history(shares[device], what);
      if (device == 0) expect_not_copied(shares[0], batch, what);
      floats.at(device) = lengths.at(device) * inputs;
      at_home.push_back(shares[device].to(sg::cpu));
    }
    const Tensor joined = sg::cat(at_home);
    expect_close(joined, pattern(batch.shape()), "the joined shares of " + each.name());
    expect_traffic(floats, {}, "in scattering " + each.name());
    joined.backward(pattern(batch.shape(), 1));
    expect_gradient(batch, pattern(batch.shape(), 1), "the gradient of " + each.name());
    expect_traffic({}, floats, "in the backward of scattering " + each.name());
  }
}

enum class Returned : std::uint8_t { outputs, losses };

/// Runs the student's function, and checks which samples each device was given to compute.
Tensor run_watched(Returned returned, const Tensors& weights, const Tensor& batch,
                   const Case& each) {
  Counts calls{};
  Counts rows{};
  const Model watched = [&](const Tensors& replica, const Tensor& samples) {
    ++calls.at(samples.device().index);
    rows.at(samples.device().index) += samples.size(0);
    if (samples.device().index == 0) {
      expect_not_copied(samples, batch, "the share that device 0 runs the model on");
      for (std::size_t i = 0; i < weights.size(); ++i)
        expect_not_copied(replica.at(i), weights[i], fmt::format("weight {} on device 0", i));
    }
    return two_layers(replica, samples);
  };
  Tensor result = returned == Returned::outputs
                      ? parallel_forward(watched, weights, batch, each.devices)
                      : parallel_loss(watched, loss_of, weights, batch, each.devices);
  const Counts due = share_lengths(each.samples, each.devices);
  for (int device = 0; device < most_devices; ++device)
    expect(rows.at(device) == due.at(device) && calls.at(device) == (due.at(device) > 0 ? 1 : 0),
           fmt::format("with {}, device {} ran the model {} times, on {} samples in all; its share "
                       "has {}",
                       each.name(), device, calls.at(device), rows.at(device), due.at(device)));
  return result;
}

/// Two steps of SGD, beside the same steps on one device. Only in the second does the batch need a
/// gradient.
void check_steps(Returned returned, const Case& each) {
  const Tensors weights = make_weights(5);
  const Tensors plain_weights = make_weights(5);
  for (const int step : {1, 2}) {
    const std::string where = fmt::format("step {} with {}", step, each.name());
    const Tensor batch = pattern({each.samples, inputs}, step).requires_grad_(step == 2);
    const Tensor plain_batch = pattern(batch.shape(), step).requires_grad_();
    Tensor expected = two_layers(plain_weights, plain_batch);
    if (returned == Returned::losses) expected = loss_of(expected);

    const Tensor result = run_watched(returned, weights, batch, each);
    expect_on(result, 0, "the result of " + where);
    expect_close(result, expected, "the result of " + where);
    expect_history(result, "the result of " + where);
    expect_close(batch, plain_batch, "the batch after " + where);

    Counts arguments{};
    Counts results{};
    Counts gradients{};
    const Counts lengths = share_lengths(each.samples, each.devices);
    for (int device = 0; device < each.devices && lengths.at(device) > 0; ++device) {
      arguments.at(device) = floats_in(weights) + lengths.at(device) * inputs;
      results.at(device) = returned == Returned::losses ? 1 : lengths.at(device) * outputs;
      gradients.at(device) = step == 2 ? arguments.at(device) : floats_in(weights);
    }
    expect_traffic(arguments, results, "in the forward of " + where);

    result.backward(pattern(expected.shape(), 5));
    expected.backward(pattern(expected.shape(), 5));
    if (step == 2) expect_gradient(batch, plain_batch.grad(), "the batch's gradient in " + where);
    for (std::size_t i = 0; i < weights.size(); ++i)
      expect_gradient(weights[i], plain_weights[i].grad(),
                      fmt::format("the gradient of weight {} in {}", i, where));
    expect_traffic(results, gradients, "in the backward of " + where);

    for (const Tensors& trained : {weights, plain_weights}) {
      sg::optim::SGD optimizer(trained, {.lr = 0.1});
      optimizer.step();
      optimizer.zero_grad();
    }
  }
}

void check_forward() {
  for (const Case& each : cases) check_steps(Returned::outputs, each);
}

void check_loss() {
  for (const Case& each : cases) check_steps(Returned::losses, each);
}

void measure() {
  fmt::print("One step of Adam on 8 samples, in multiples of the weights' size\n");
  fmt::print("                  sent + received                         peak memory\n");
  fmt::print(
      "devices   device 0   device 1   a ring's rank   device 0   device 1: forward   backward\n");
  for (const int devices : {2, 3, 4, 8}) {
    const Tensors weights = make_weights(1024);
    const auto size = static_cast<double>(floats_in(weights));
    const auto traffic = [&](int device) {
      return (floats_sent.at(device) + floats_received.at(device)) / size;
    };
    const auto peak = [&](int device) {
      return sg::memory_stats({.index = device}).peak_bytes / (4 * size);
    };

    reset_traffic();
    for (const int device : {0, 1}) sg::reset_peak_memory_stats({.index = device});
    const Tensor loss = parallel_loss(two_layers, loss_of, weights, pattern({8, inputs}), devices);
    const double forward_peak = peak(1);
    sg::reset_peak_memory_stats({.index = 1});
    loss.backward();
    sg::optim::Adam(weights).step();
    fmt::print("{:7}{:11.1f}{:11.1f}{:16.1f}{:11.1f}{:20.1f}{:11.1f}\n", devices, traffic(0),
               traffic(1), 4.0 * (devices - 1) / devices, peak(0), forward_peak, peak(1));
  }
  fmt::print("The ring's column is its formula, and the others are measured.\n");
  reset_traffic();
}

}  // namespace

Tensor copy_to(const Tensor& x, int device) {
  expect(device >= 0 && device < most_devices,
         fmt::format("copy_to: there is no device {}", device));
  floats_sent.at(x.device().index) += x.numel();
  floats_received.at(device) += x.numel();
  return x.device().index == device ? x.detach().clone()
                                    : x.detach().to(sg::Device{.index = device});
}

int main(int argc, char** argv) {
  return run_lesson(argc, argv,
                    {{"carry", check_carry},
                     {"scatter", check_scatter},
                     {"forward", check_forward},
                     {"loss", check_loss}},
                    measure);
}
