// Learns a noisy sine under any parallel layout. Try --help, or:
//   starter --ranks 3 --strategy fsdp --save run

#include <shardgrad/shardgrad.h>

#include "snake.h"

namespace sg = shardgrad;
namespace nn = sg::nn;

struct Block : nn::Module {
  sg::Tensor forward(const sg::Tensor& x) const { return x + down(snake(up(x))); }

  nn::Handle<nn::Linear> up = add<nn::Linear>("up", 16, 48);
  nn::Handle<nn::Linear> down = add<nn::Linear>("down", 48, 16);
};

// A plain forward(x) is enough for data parallelism. The `stage` argument and `pipeline_plan` are
// only for pipelines (--pp), and `tensor_plan` is only for tensor parallelism (--tp).
struct Net : nn::Module {
  explicit Net(bool recompute) : recompute(recompute) {}

  sg::Tensor forward(const sg::dist::Stage& stage, sg::Tensor x) const {
    if (stage.first) x = input(x);
    for (std::int64_t i = 0; i < blocks->size(); ++i) {
      if (stage.has(i)) x = recompute ? sg::checkpoint((*blocks)[i], x) : (*blocks)[i](x);
    }
    return stage.last ? output(x) : x;
  }
  static sg::dist::TensorPlan tensor_plan() {
    using enum sg::dist::TensorSplit;
    return {{"blocks.*.up", columns}, {"blocks.*.down", rows}};
  }
  static sg::dist::PipelinePlan pipeline_plan() { return {{"input"}, "blocks", {"output"}}; }

  bool recompute;
  nn::Handle<nn::Linear> input = add<nn::Linear>("input", 1, 16);
  nn::Handle<nn::ModuleList<Block>> blocks = add<nn::ModuleList<Block>>("blocks", 3);
  nn::Handle<nn::Linear> output = add<nn::Linear>("output", 16, 1);
};

static sg::dist::Dataset points(double spacing) {
  const sg::Tensor x = sg::arange(-3.0, 3.0, spacing).unsqueeze(1);
  return {x, sg::sin(x) + 0.2 * sg::sin(1000 * x)};
}

int main(int argc, char** argv) {
  std::int64_t steps = 300;
  sg::training::Settings settings{.batch = 50};
  sg::training::CommandLine flags("Learns a noisy sine.");
  flags.integer("--steps", steps, "Updates", 0);
  flags.add(settings);
  if (const auto status = flags.parse(argc, argv)) return *status;

  return settings.run([&](sg::dist::ProcessGroup& world) {
    const auto model = sg::training::distribute<Net>(settings.layout, world, settings.recompute);
    sg::optim::AdamW optimizer(model.parameters(), {.lr = 2e-3});
    const auto loss = [&](const sg::dist::Batch& batch) {
      return sg::mse_loss(model(batch.inputs), batch.targets);
    };
    sg::training::Trainer trainer(
        model, optimizer, settings,
        {.data = points(0.01), .validation = points(0.047), .loss = loss, .steps = steps});
    trainer.fit();
  });
}
