// Measures what --exact costs: whole steps of the `transformer` workload on two ranks, with and
// without it, in turns.

#include <algorithm>
#include <chrono>

#include "models/encoder.h"

namespace samples {
namespace {

constexpr std::int64_t microbatch = 8;

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

/// The model is built anew in each call, because an exact model changes its thread's choice of
/// kernels for as long as it lives.
double seconds_per_step(const sg::training::Layout& layout, std::int64_t microbatches,
                        const sg::dist::ProcessGroup& world) {
  const auto model = sg::training::distribute<Encoder>(layout, world, EncoderConfig{});
  sg::optim::AdamW optimizer(model.parameters(), {.lr = 1e-4});
  const std::int64_t batch_size = microbatch * microbatches * world.size();
  const sg::Tensor ids = sg::randint(0, model->config.vocab, {4 * batch_size, 128});
  std::vector<double> seconds;
  for (const sg::dist::Batch& batch : sg::dist::DataLoader(
           {ids, ids}, world, {.global_batch = batch_size, .microbatch = layout.microbatch})) {
    world.barrier();
    const auto started = std::chrono::steady_clock::now();
    compute_gradients(model, batch, [&](const sg::dist::Batch& part) {
      return model(part.inputs, part.targets);
    });
    sg::optim::clip_grad_norm_(model.parameters(), 1);
    optimizer.step();
    world.barrier();
    seconds.push_back(
        std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count());
  }
  return median({seconds.begin() + 1, seconds.end()});  // the first step allocates
}

void compare(const std::string& strategy, std::int64_t microbatches, std::int64_t rounds,
             const sg::dist::ProcessGroup& world) {
  std::vector<double> ratios(rounds);
  for (double& ratio : ratios) {
    const double usual =
        seconds_per_step({.strategy = strategy, .accumulate = microbatches}, microbatches, world);
    ratio = seconds_per_step({.strategy = strategy, .exact = true, .microbatch = microbatch},
                             microbatches, world) /
            usual;
  }
  if (world.rank() != 0) return;
  fmt::print("{}, {} microbatches for each rank: {:.3f} times as long ({:.3f} to {:.3f})\n",
             strategy, microbatches, median(ratios), std::ranges::min(ratios),
             std::ranges::max(ratios));
}

}  // namespace
}  // namespace samples

int main(int argc, char** argv) {
  std::int64_t microbatches = 1;
  std::int64_t rounds = 5;
  sg::training::CommandLine flags("Measures what --exact costs on two ranks.");
  flags.integer("--microbatches", microbatches, "Of 8 samples, for each rank", 1, 64);
  flags.integer("--rounds", rounds, "Each times three steps of both kinds", 1, 1000);
  if (const auto status = flags.parse(argc, argv)) return *status;
  return sg::dist::run(
      [&](const sg::dist::ProcessGroup& world) {
        for (const char* strategy : {"ddp", "fsdp"})
          samples::compare(strategy, microbatches, rounds, world);
      },
      {.ranks = 2, .threads = 1});
}
