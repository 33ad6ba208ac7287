// Times one training step of a reference workload, as torch_bench.py and hf_bench.py do: zero_grad,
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
  bool half_residual = false;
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

/// Milliseconds for `work`, including what it queues on a card.
double time_of(sg::Device device, const std::function<void()>& work) {
  if (device != sg::cpu) sg::cuda::synchronize(device);
  const auto started = std::chrono::steady_clock::now();
  work();
  if (device != sg::cpu) sg::cuda::synchronize(device);
  return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - started)
      .count();
}

void report(const sg::training::DistributedModel& model, const Settings& settings,
            std::int64_t batch, const std::vector<double>& milliseconds) {
  const sg::dist::ProcessGroup& world = model.world();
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
      settings.workload, settings.layout.precision, settings.layout.strategy_for(world),
      model.device() == sg::cpu ? "cpu" : "cuda", world.size(), sg::get_num_threads(), batch,
      milliseconds.size(), parameters, median(milliseconds), usage.ru_maxrss / 1024);
}

template <class Model>
void measure(const sg::training::Distributed<Model>& model, Workload workload,
             const Settings& settings) {
  sg::optim::AdamW optimizer(model.module().parameters(), {.lr = 1e-4});
  if (settings.layout.offload) optimizer.offload(&model.module());
  if (settings.batch > 0) workload.targets[0] = settings.batch;
  const std::int64_t warmup = std::max<std::int64_t>(2, workload.steps / 10);
  const std::int64_t steps = settings.steps > 0 ? settings.steps : workload.steps;

  const sg::Device device = model.device();
  std::vector<double> milliseconds;
  for (std::int64_t step = -warmup; step < steps; ++step) {
    const sg::Tensor inputs =
        workload.features > 0
            ? sg::randn({workload.targets[0], workload.features}, {.device = device})
            : sg::randint(0, workload.classes, workload.targets, {.device = device});
    const sg::Tensor targets =
        sg::randint(0, workload.classes, workload.targets, {.device = device});
    const double elapsed = time_of(device, [&] {
      optimizer.zero_grad();
      model.step([&](std::int64_t /*microbatch*/) { return model(inputs, targets); });
      optimizer.step();
    });
    if (step >= 0) milliseconds.push_back(elapsed);
  }
  report(model, settings, workload.targets[0], milliseconds);
}

/// Times decoding after a prompt of 128 tokens. Each step makes one token, and by default there are
/// 64 steps.
void measure_decoding(const DistributedDecoder& model, const Settings& settings) {
  const sg::NoGrad no_grad;
  const std::int64_t batch = std::max<std::int64_t>(settings.batch, 1);
  Past past;
  sg::Tensor logits =
      model(sg::randint(0, model->config.vocab, {batch, 128}, {.device = model.device()}), &past);
  std::vector<double> milliseconds(settings.steps > 0 ? settings.steps : 64);
  for (double& elapsed : milliseconds)
    elapsed =
        time_of(model.device(), [&] { logits = model(sg::argmax(logits, 1).unsqueeze(1), &past); });
  report(model, settings, batch, milliseconds);
}

void run(const Settings& settings, const sg::dist::ProcessGroup& world) {
  const Layout& layout = settings.layout;
  const DecoderConfig gpt2{
      .vocab = 50257, .positions = 1024, .layers = 12, .heads = 12, .width = 768};
  const DecoderConfig smollm2{.vocab = 49152,
                              .layers = 30,
                              .heads = 9,
                              .width = 576,
                              .feed_forward = 1536,
                              .family = "llama",
                              .kv_heads = 3};
  const DecoderConfig qwen{.vocab = 151936,
                           .layers = 24,
                           .heads = 14,
                           .width = 896,
                           .feed_forward = 4864,
                           .family = "qwen2",
                           .kv_heads = 2,
                           .qkv_bias = true};
  const auto decoder = [&](DecoderConfig config,
                           const std::optional<sg::nn::LoraOptions>& lora = {}) {
    if (settings.half_residual) config.residual = layout.dtype();
    return distribute_decoder(layout, world, config, lora);
  };
  if (settings.workload == "mlp") {
    measure(distribute<Mlp>(layout, world, false), {{32}, Mlp::classes, 500, Mlp::features},
            settings);
  } else if (settings.workload == "cnn") {
    measure(distribute<Cnn>(layout, world), {{64}, Cnn::classes, 200, Cnn::features}, settings);
  } else if (settings.workload == "gpt-tiny") {
    measure(decoder(DecoderConfig{}), {{12, 64}, 256, 40}, settings);
  } else if (settings.workload == "transformer") {
    measure(distribute<Encoder>(layout, world, EncoderConfig{}), {{8, 128}, 10000, 6}, settings);
  } else if (settings.workload == "gpt2") {
    measure(decoder(gpt2), {{1, 1024}, gpt2.vocab, 3}, settings);
  } else if (settings.workload == "qwen") {
    measure(decoder(qwen), {{1, 1024}, qwen.vocab, 3}, settings);
  } else if (settings.workload == "llama-decode") {
    measure_decoding(decoder(smollm2), settings);
  } else {
    std::optional<sg::nn::LoraOptions> lora;
    if (settings.workload == "llama-lora") lora = {.rank = 16};
    measure(decoder(smollm2, lora), {{2, 256}, smollm2.vocab, 3}, settings);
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
               {"mlp", "cnn", "gpt-tiny", "transformer", "gpt2", "llama", "llama-lora",
                "llama-decode", "qwen"});
  flags.integer("--batch", settings.batch, "Samples per rank; by default the workload's");
  flags.integer("--steps", settings.steps, "Timed steps; by default the workload's");
  flags.toggle("--half-residual", settings.half_residual, "As in train_gpt, for the decoders");
  flags.toggle("--compile", compile,
               "Taken for torch_bench.py's sake; there is nothing to compile");
  flags.add(settings.layout);
  if (const auto status = flags.parse(argc, argv)) return *status;
  return settings.layout.run([&](sg::dist::ProcessGroup& world) { samples::run(settings, world); });
}
