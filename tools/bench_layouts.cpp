// Measures how well layouts overlap communication with computing, balance ranks of unequal speed,
// and keep a pipeline's stages busy. Each of those figures is a ratio of times from the same run.
// It also counts the network packets of a collective.

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <thread>

#include "models/gpt.h"
#include "training/require.h"

namespace samples {
namespace {

namespace dist = sg::dist;
using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

double seconds_for(const std::function<void()>& action) {
  const Clock::time_point started = Clock::now();
  action();
  return Seconds(Clock::now() - started).count();
}

/// The median, averaged over the ranks so that all decide alike.
double typical(std::vector<double> values, const dist::ProcessGroup& world) {
  std::ranges::sort(values);
  const sg::Tensor median = sg::tensor(values[values.size() / 2], {.dtype = sg::float64});
  world.all_reduce(median, dist::ReduceOp::avg);
  return median.item();
}

void overlap(const std::string& strategy, const dist::ProcessGroup& world) {
  const auto plain = sg::nn::make<Gpt>(DecoderConfig{.positions = 128, .layers = 12, .width = 256});
  const dist::Parallel<Gpt> model =
      strategy == "ddp" ? dist::Parallel<Gpt>(dist::DDP(plain, world, {.bucket_cap_mb = 2}))
                        : dist::FSDP(plain, world);
  const sg::Tensor ids = sg::randint(0, 256, {4, 128});
  std::vector<double> backwards;
  const auto step = [&](std::optional<dist::Link> link) {
    world.configure({.simulated_link = link});
    model->zero_grad();
    world.barrier();
    return seconds_for([&] {
      const sg::Tensor loss = model(ids, ids);
      backwards.push_back(seconds_for([&] { loss.backward(); }));
    });
  };

  constexpr int trials = 5;
  const std::int64_t sent_before = world.stats().bytes_sent;
  for (int i = 0; i < trials; ++i) step({});
  const double communication = typical(backwards, world) / 2;
  const dist::Link slow{.bytes_per_second =
                            static_cast<double>(world.stats().bytes_sent - sent_before) / trials /
                            communication};
  std::vector<double> added(21);
  for (double& seconds : added) seconds = step(slow) - step({});
  const double exposed = typical(added, world);
  if (world.rank() == 0) {
    fmt::print("{}: {:.0f} ms of communication add {:.0f} ms to a step: {:.0f}% hidden\n", strategy,
               1e3 * communication, 1e3 * exposed, 100 * (1 - exposed / communication));
  }
}

/// Rank 1 waits twice as long as it has computed, which makes it three times slower per sample.
double step_with_a_slow_rank(bool balance, const dist::ProcessGroup& world) {
  const dist::DDP model(sg::nn::make<Gpt>(DecoderConfig{}), world);
  sg::optim::AdamW optimizer(model.parameters());
  const sg::Tensor ids = sg::randint(0, 256, {32 * 30, 64});
  std::vector<double> steps;
  for (const auto& [x, y, weight] :
       dist::DataLoader({ids, ids}, world, {.global_batch = 32, .balance = balance})) {
    const Clock::time_point started = Clock::now();
    optimizer.zero_grad();
    const sg::HookHandle lag =
        model->positions->weight.register_hook([&](const sg::Tensor& /*grad*/) {
          if (world.rank() == 1) std::this_thread::sleep_for(2 * (Clock::now() - started));
          return sg::Tensor();
        });
    (model(x, y) * weight).backward();
    lag.remove();
    optimizer.step();
    steps.push_back(Seconds(Clock::now() - started).count());
  }
  return typical(steps, world);
}

void balancing(const dist::ProcessGroup& world) {
  const double equal = step_with_a_slow_rank(false, world);
  const double balanced = step_with_a_slow_rank(true, world);
  if (world.rank() == 0)
    fmt::print("equal shares {:.0f} ms, balanced {:.0f} ms: {:.2f} times as fast\n", 1e3 * equal,
               1e3 * balanced, equal / balanced);
}

/// A stage that sleeps for its work, so that more stages than cores can be measured.
struct Sleeper : sg::nn::Module {
  sg::Tensor forward(const sg::Tensor& x) {
    const auto work = [this](double seconds) {
      busy += seconds_for([=] { std::this_thread::sleep_for(Seconds(seconds)); });
    };
    sg::autograd::Op op("sleep", {x});
    work(0.01);
    return op.finish(x, [work](sg::autograd::Backward& back) {
      work(0.02);
      back.add_grad(0, back.grad());
    });
  }

  double busy = 0;
};

void bubble(dist::PipelineSchedule schedule, std::int64_t microbatches,
            const dist::ProcessGroup& world) {
  const dist::Parallel model(sg::nn::make<Sleeper>());
  const dist::Pipeline pipeline(world, sg::cpu, schedule);
  std::vector<double> idle_shares(3);
  for (double& idle : idle_shares) {
    model->busy = 0;
    world.barrier();
    const double total = seconds_for([&] {
      pipeline.step(
          model, microbatches, [&](std::int64_t /*microbatch*/, const sg::Tensor& received) {
            const sg::Tensor y =
                model(received.defined() ? received : sg::ones({64, 256}, {.requires_grad = true}));
            return pipeline.stage().last ? y.sum() : y;
          });
      world.barrier();
    });
    idle = 1 - model->busy / total;
  }
  const double measured = typical(idle_shares, world);
  if (world.rank() != 0) return;
  fmt::print("{}, {} stages, {} microbatches: idle {:.1f}%, in theory {:.1f}%\n",
             schedule == dist::PipelineSchedule::gpipe ? "gpipe" : "1f1b", world.size(),
             microbatches, 100 * measured,
             100.0 * (world.size() - 1) / static_cast<double>(microbatches + world.size() - 1));
}

/// The packets on the loopback interface so far, from all processes in this network namespace.
std::int64_t loopback_packets() {
  std::ifstream counters("/proc/net/dev");
  std::string word;
  while (counters >> word && word != "lo:") {
  }
  std::int64_t bytes = 0;
  std::int64_t packets = 0;
  require(static_cast<bool>(counters >> bytes >> packets), "/proc/net/dev does not list lo");
  return packets;
}

void count_packets(const dist::ProcessGroup& world) {
  require(world.backend() == "gloo" && world.local_size() == world.size(),
          "start it on one machine, with shardgrad run --nproc_per_node=N");
  const sg::Tensor values = sg::zeros({64});
  constexpr int trials = 100;
  world.all_reduce(values);
  const std::int64_t before = loopback_packets();
  const double seconds = seconds_for([&] {
    for (int i = 0; i < trials; ++i) world.all_reduce(values);
  });
  const auto packets = static_cast<double>(loopback_packets() - before);
  world.barrier();  // a rank that leaves sends packets to all others, which must not be counted
  if (world.rank() == 0)
    fmt::print("{} ranks, an all-reduce of {} floats: {:.1f} packets a rank, {:.2f} ms\n",
               world.size(), values.numel(), packets / trials / world.size(),
               1e3 * seconds / trials);
}

}  // namespace
}  // namespace samples

int main(int argc, char** argv) {
  using namespace samples;
  std::string what;
  std::int64_t ranks = 2;
  sg::training::CommandLine flags(
      "Measures overlap, load balancing, a pipeline's idle share and packets.",
      "  bench_layouts overlap\n  bench_layouts pipeline --ranks 4\n"
      "  shardgrad run --nproc_per_node=32 bench_layouts packets\n");
  flags.choice("what", what, "The benchmark", {"overlap", "balance", "pipeline", "packets"});
  flags.integer("--ranks", ranks, "Ranks as threads", 2, 64);
  if (const auto status = flags.parse(argc, argv)) return *status;

  return dist::run(
      [&](const dist::ProcessGroup& world) {
        if (what == "balance") return balancing(world);
        if (what == "packets") return count_packets(world);
        if (what == "overlap") {
          for (const char* strategy : {"ddp", "fsdp"}) overlap(strategy, world);
          return;
        }
        for (const auto schedule :
             {dist::PipelineSchedule::gpipe, dist::PipelineSchedule::one_forward_one_backward}) {
          for (const std::int64_t microbatches : {1, 4, 16}) bubble(schedule, microbatches, world);
        }
      },
      {.ranks = static_cast<int>(ranks), .threads = 1});
}
