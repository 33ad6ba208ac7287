// DDP: every rank has the whole model and its own samples, and hooks average the gradients.

#include <chrono>
#include <memory>

#include "lesson.h"

using sg::dist::ReduceOp;

// Exercise: as soon as a parameter's gradient is whole, average it.
void average_each(const Tensors& parameters, const ProcessGroup& world) {
  for (const Tensor& parameter : parameters)
    parameter.register_post_accumulate_grad_hook(
        [&] { world.all_reduce(parameter.grad(), ReduceOp::avg); });
}

/// Gradients that travel as one message.
struct Bucket {
  Tensor flat;
  std::size_t members = 0;
  std::size_t ready = 0;
  sg::dist::Work averaging;
};

// Exercise: let backward write the gradients straight into one flat tensor. When its last one is
// there, start the all-reduce, and wait only when backward has ended.
void average_together(const Tensors& parameters, const ProcessGroup& world) {
  std::vector<std::int64_t> sizes;
  std::int64_t total = 0;
  for (const Tensor& parameter : parameters) total += sizes.emplace_back(parameter.numel());
  const auto bucket = std::make_shared<Bucket>(Bucket{sg::zeros({total}), parameters.size()});
  const Tensors slots = bucket->flat.split_with_sizes(sizes);

  for (std::size_t i = 0; i < parameters.size(); ++i) {
    parameters[i].set_grad_destination(slots[i].view(parameters[i].shape()));
    parameters[i].register_post_accumulate_grad_hook([bucket, world] {
      if (++bucket->ready % bucket->members != 0) return;
      bucket->averaging = world.all_reduce_async(bucket->flat, ReduceOp::avg);
      sg::autograd::on_backward_end([bucket] { bucket->averaging.wait(); });
    });
  }
}

void average_in_two_buckets(const Tensors& parameters, const ProcessGroup& world) {
  const auto middle = parameters.begin() + std::ssize(parameters) / 2;
  average_together({parameters.begin(), middle}, world);
  average_together({middle, parameters.end()}, world);
}

/// Returns how many all-reduces it took.
std::int64_t run(const char* name, void (*attach)(const Tensors&, const ProcessGroup&),
                 const Tensors& expected, const ProcessGroup& world) {
  const auto network = make_network();
  const Tensors parameters = network.parameters();
  attach(parameters, world);
  const Tensor loss = loss_of(network(make_batch(32).chunk(world.size())[world.rank()]));

  world.barrier();
  const std::int64_t before = world.stats().all_reduces;
  const auto started = std::chrono::steady_clock::now();
  loss.backward();
  const std::chrono::duration<double, std::milli> elapsed =
      std::chrono::steady_clock::now() - started;
  const std::int64_t calls = world.stats().all_reduces - before;
  if (world.rank() == 0)
    fmt::print("{:20}{:3} all-reduces, backward takes {:.0f} ms\n", name, calls, elapsed.count());
  for (std::size_t i = 0; i < parameters.size(); ++i)
    expect_close(parameters[i].grad(), expected[i].grad(), "a gradient");
  return calls;
}

int main() {
  return grade(4, [](ProcessGroup& world) {
    const sg::dist::DDP library(make_network(), world);
    loss_of(library(make_batch(32).chunk(world.size())[world.rank()])).backward();

    // Every message pays the latency, however small it is.
    world.configure({.simulated_link = sg::dist::Link{.latency_seconds = 0.002}});
    run("one by one", average_each, library.parameters(), world);
    expect(run("in two buckets", average_in_two_buckets, library.parameters(), world) == 2,
           "one all-reduce for each bucket");
  });
}
