// DataParallel: one process copies the model to every device in each step, and everything that
// comes back goes to the first.

#include <array>

#include "lesson.h"

constexpr std::array<sg::Device, 4> devices{
    {{.index = 1}, {.index = 2}, {.index = 3}, {.index = 4}}};

/// Bytes into and out of each device.
std::array<std::int64_t, devices.size()> traffic;

/// A copy from the first device to another, or back.
Tensor carry(const Tensor& tensor, std::size_t from, std::size_t to) {
  if (from == to) return tensor;
  for (const std::size_t device : {from, to}) traffic.at(device) += 4 * tensor.numel();
  return tensor.to(devices.at(to));
}

Tensor network_with(const Tensors& weights, Tensor x) {
  for (std::size_t i = 0; i < weights.size(); i += 2)
    x = sg::tanh(sg::linear(x, weights[i], weights[i + 1]));
  return x;
}

// Exercise: replicate, scatter, compute, gather. Copies are differentiable, so backward needs
// nothing more: it sends each gradient back the way that its tensor came, and sums where ways meet.
Tensor data_parallel(const Tensors& weights, const Tensor& batch) {
  const Tensors parts = batch.chunk(devices.size());
  Tensors outputs;
  for (std::size_t device = 0; device < devices.size(); ++device) {
    Tensors replica;
    for (const Tensor& weight : weights) replica.push_back(carry(weight, 0, device));
    outputs.push_back(carry(network_with(replica, carry(parts[device], 0, device)), device, 0));
  }
  return sg::cat(outputs);
}

int main() {
  return grade(1, [](ProcessGroup& /*world*/) {
    const auto network = make_network();
    network->to(devices[0]);
    const Tensor batch = make_batch(32).to(devices[0]);
    loss_of(data_parallel(network.parameters(), batch)).backward();
    const Tensor gradient = network.parameters()[0].grad();
    sg::optim::Adam(network.parameters()).step();

    fmt::print("device    peak memory    copied in forward\n");
    for (std::size_t i = 0; i < devices.size(); ++i)
      fmt::print("{:6}{:12.0f} kB{:18.0f} kB\n", i,
                 kilobytes(sg::memory_stats(devices.at(i)).peak_bytes), kilobytes(traffic.at(i)));
    expect(traffic[3] > 0 && traffic[0] == 3 * traffic[3],
           "every device works, and the first carries all the others' traffic");

    const sg::dist::DataParallel library(make_network, {devices.begin(), devices.end()});
    loss_of(library(batch)).backward();
    expect_close(gradient, library.parameters()[0].grad(), "the gradient");
  });
}
