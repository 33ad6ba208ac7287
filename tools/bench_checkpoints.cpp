// Measures how long a save holds up training, and how saving and resuming grow with a job.
// Every figure is a ratio of times from the same run.

#include <fmt/core.h>

#include <algorithm>
#include <chrono>

#include "models/gpt.h"
#include "training/require.h"

namespace samples {
namespace {

namespace fs = std::filesystem;

/// A model under FSDP with AdamW's state, as after one step.
struct Job {
  Job(const DecoderConfig& config, sg::dist::ProcessGroup ranks)
      : world(std::move(ranks)),
        model(sg::nn::make<Gpt>(config), world),
        optimizer(model.parameters()),
        checkpoints(world, {.keep = 1}) {
    const sg::Tensor ids = sg::randint(0, 256, {1, 4});
    model(ids, ids).backward();
    optimizer.step();
    checkpoints.add("model", *model);
    checkpoints.add("optimizer", optimizer);
  }

  /// The median time of five runs of `action`. Each lasts until the slowest rank is done.
  double seconds_for(const std::function<void()>& action) {
    std::vector<double> times(5);
    for (double& time : times) {
      checkpoints.wait();
      world.barrier();
      const auto started = std::chrono::steady_clock::now();
      action();
      world.barrier();
      time = std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count();
    }
    std::ranges::sort(times);
    return times[2];
  }

  sg::dist::ProcessGroup world;
  sg::dist::FSDP<Gpt> model;
  sg::optim::AdamW optimizer;
  sg::dist::Checkpointer checkpoints;
};

void stall(const fs::path& folder, const sg::dist::ProcessGroup& world) {
  Job job({.vocab = 50257, .positions = 1024, .layers = 12, .heads = 12, .width = 768}, world);
  const double waiting = job.seconds_for([&] { job.checkpoints.save(folder, 1); });
  const double copying = job.seconds_for([&] { job.checkpoints.save_async(folder, 1); });
  fmt::print(
      "GPT-2 124M: save holds up the loop for {:.2f} s, save_async for {:.2f} s: {:.2f} of it\n",
      waiting, copying, copying / waiting);
}

/// The seconds that a save takes, and those that a resume takes.
std::pair<double, double> costs(const fs::path& folder, const DecoderConfig& config, int ranks) {
  std::pair<double, double> seconds;
  sg::dist::spawn(
      [&](sg::dist::ProcessGroup& world) {
        Job job(config, world);
        const double save = job.seconds_for([&] { job.checkpoints.save(folder, 1); });
        const double resume = job.seconds_for([&] { job.checkpoints.resume(folder); });
        if (world.rank() == 0) seconds = {save, resume};
      },
      {.ranks = ranks, .threads = 1});
  return seconds;
}

void show_growth(const char* what, std::pair<double, double> small,
                 std::pair<double, double> large) {
  fmt::print(
      "{}: save {:.3f} s to {:.3f} s ({:.1f} times), resume {:.3f} s to {:.3f} s ({:.1f} times)\n",
      what, small.first, large.first, large.first / small.first, small.second, large.second,
      large.second / small.second);
}

}  // namespace
}  // namespace samples

int main(int argc, char** argv) {
  using namespace samples;
  std::string parent;
  sg::training::CommandLine flags("Times saving and resuming. It needs 3 GB of disk.");
  flags.text("DIR", parent, "A folder on the disk to measure");
  if (const auto status = flags.parse(argc, argv)) return *status;
  try {
    const fs::path folder = fs::path(parent) / "bench_checkpoints.run";
    require(fs::create_directory(folder), "{} is there already", folder.string());
    sg::dist::spawn([&](sg::dist::ProcessGroup& world) { stall(folder / "stall", world); });
    show_growth("40 to 400 layers", costs(folder / "40", {.layers = 40, .width = 32}, 1),
                costs(folder / "400", {.layers = 400, .width = 32}, 1));
    show_growth("6 to 60 ranks", costs(folder / "6", {}, 6), costs(folder / "60", {}, 60));
    fs::remove_all(folder);
  } catch (const std::exception& error) {
    fmt::print(stderr, "error: {}\n", error.what());
    return 1;
  }
}
