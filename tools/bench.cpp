// Times one training step of a reference workload, as torch_bench.py does in PyTorch: zero_grad,
// forward, loss, backward and AdamW, on fresh random batches. The batch is per rank.

#include <sys/resource.h>

#include <algorithm>
#include <chrono>

#include "models/cnn.h"
#include "models/encoder.h"
#include "models/mlp.h"
#include "models/plans.h"

namespace samples {
namespace {

using sg::training::distribute;
using sg::training::Layout;

struct Settings {
  std::string workload;
  Layout layout;
  std::int64_t batch = 0;
  std::int64_t steps = 0;
};

struct Workload {
  sg::Shape targets;
  std::int64_t classes;
  std::int64_t steps;
  std::int64_t features = 0;  // 0 if the inputs are tokens
};

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

template <class Model>
void measure(const sg::training::Distributed<Model>& model, Workload workload,
             const Settings& settings, const sg::dist::ProcessGroup& world) {
  const Layout& layout = settings.layout;
  sg::optim::AdamW optimizer(model.module().parameters(), {.lr = 1e-4});
  if (settings.batch > 0) workload.targets[0] = settings.batch;
  const std::int64_t warmup = std::max<std::int64_t>(2, workload.steps / 10);
  const std::int64_t steps = settings.steps > 0 ? settings.steps : workload.steps;

  const sg::Device device = layout.device_for(world);
  const auto finish_queued_work = [&] {
    if (device != sg::cpu) sg::cuda::synchronize(device);
  };
  std::vector<double> milliseconds;
  for (std::int64_t step = -warmup; step < steps; ++step) {
    const sg::Tensor inputs =
        workload.features > 0
            ? sg::randn({workload.targets[0], workload.features}, {.device = device})
            : sg::randint(0, workload.classes, workload.targets, {.device = device});
    const sg::Tensor targets =
        sg::randint(0, workload.classes, workload.targets, {.device = device});
    finish_queued_work();
    const auto started = std::chrono::steady_clock::now();
    optimizer.zero_grad();
    model.step([&](std::int64_t /*microbatch*/) { return model(inputs, targets); });
    optimizer.step();
    finish_queued_work();
    const std::chrono::duration<double, std::milli> elapsed =
        std::chrono::steady_clock::now() - started;
    if (step >= 0) milliseconds.push_back(elapsed.count());
  }

  if (world.rank() != 0) return;
  std::int64_t parameters = 0;
  for (const sg::Tensor& parameter : model.module().parameters())
    parameters += parameter.full_shape().numel();
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  fmt::print(
      R"({{"workload": "{}", "precision": "{}", "strategy": "{}", "device": "{}", "ranks": {}, "threads": {}, "batch": {}, )"
      R"("steps": {}, "parameters": {}, "step_ms": {:.3f}, "peak_rss_mb": {}}})"
      "\n",
      settings.workload, layout.precision, layout.strategy_for(world),
      device == sg::cpu ? "cpu" : "cuda", world.size(), sg::get_num_threads(), workload.targets[0],
      steps, parameters, median(milliseconds), usage.ru_maxrss / 1024);
}

void run(const Settings& settings, const sg::dist::ProcessGroup& world) {
  const Layout& layout = settings.layout;
  if (settings.workload == "mlp") {
    measure(distribute<Mlp>(layout, world, false), {{32}, Mlp::classes, 500, Mlp::features},
            settings, world);
  } else if (settings.workload == "cnn") {
    measure(distribute<Cnn>(layout, world), {{64}, Cnn::classes, 200, Cnn::features}, settings,
            world);
  } else if (settings.workload == "gpt-tiny") {
    measure(distribute_decoder(layout, world, DecoderConfig{}), {{12, 64}, 256, 40}, settings,
            world);
  } else if (settings.workload == "transformer") {
    measure(distribute<Encoder>(layout, world, EncoderConfig{}), {{8, 128}, 10000, 6}, settings,
            world);
  } else {
    const DecoderConfig gpt2{
        .vocab = 50257, .positions = 1024, .layers = 12, .heads = 12, .width = 768};
    measure(distribute_decoder(layout, world, gpt2), {{1, 1024}, gpt2.vocab, 3}, settings, world);
  }
}

}  // namespace
}  // namespace samples

int main(int argc, char** argv) {
  samples::Settings settings;
  settings.layout.device = "cpu";  // as in torch_bench.py
  bool compile = false;
  sg::training::CommandLine flags(
      "Times a training step and prints a line of JSON.",
      "  bench gpt-tiny\n  mpirun -n 2 bench transformer --strategy fsdp --precision bf16\n");
  flags.choice("workload", settings.workload, "The model and its batch",
               {"mlp", "cnn", "gpt-tiny", "transformer", "gpt2"});
  flags.integer("--batch", settings.batch, "Samples per rank; by default the workload's");
  flags.integer("--steps", settings.steps, "Timed steps; by default the workload's");
  flags.toggle("--compile", compile,
               "Taken for torch_bench.py's sake; there is nothing to compile");
  flags.add(settings.layout);
  if (const auto status = flags.parse(argc, argv)) return *status;
  return settings.layout.run([&](sg::dist::ProcessGroup& world) { samples::run(settings, world); });
}
