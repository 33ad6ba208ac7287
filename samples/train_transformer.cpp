// Teaches a Transformer encoder to sort sequences, under any layout.

#include "models/encoder.h"
#include "training/accuracy.h"
#include "training/architecture.h"
#include "training/synthetic.h"

using namespace samples;
using sg::dist::Batch;

int main(int argc, char** argv) {
  EncoderConfig config{.positions = 128};
  std::int64_t steps = 100;
  std::int64_t held_out = 64;
  double lr = 1e-4;
  sg::training::Settings settings{.batch = 8};
  sg::training::CommandLine flags(
      "Trains a Transformer encoder with AdamW to sort random sequences.",
      "  train_transformer --strategy fsdp --ranks 2 --precision bf16\n"
      "  train_transformer --vocab 10 --length 8 --width 64 --heads 4 --layers 2 \\\n"
      "      --feed-forward 128 --batch 64 --lr 1e-3 --steps 600 --held-out 1000\n");
  flags.integer("--vocab", config.vocab, "Distinct values");
  flags.integer("--length,--context", config.positions, "Values per sequence");
  flags.integer("--width", config.width, "Features per position");
  flags.integer("--heads", config.heads, "Attention heads; they must divide the width");
  flags.integer("--layers", config.layers, "Blocks", 1, 1 << 16);
  flags.integer("--feed-forward", config.feed_forward, "Hidden features of a block");
  flags.real("--dropout", config.dropout, "Probability", 0, 1);
  flags.integer("--steps", steps, "Updates, each on new sequences", 0);
  flags.integer("--held-out", held_out, "Sequences on which accuracy per position is measured");
  flags.real("--lr", lr, "Learning rate");
  flags.add(settings);
  if (const auto status = flags.parse(argc, argv)) return *status;
  config.recompute = settings.recompute;

  return settings.run([&](sg::dist::ProcessGroup& world) {
    const auto sequences = [&](std::int64_t size, std::uint64_t seed) {
      return sorting_task(size, config.positions, config.vocab, seed);
    };
    constexpr std::int64_t never_repeats = std::int64_t{1} << 50;

    const auto model = sg::training::distribute<Encoder>(settings.layout, world, config);
    sg::optim::AdamW optimizer(model.parameters(), {.lr = lr});
    sg::training::Trainer trainer(
        model, optimizer, settings,
        {.data = sequences(never_repeats, settings.seed),
         .validation = sequences(held_out, ~settings.seed),
         .loss = [&](const Batch& batch) { return model(batch.inputs, batch.targets); },
         .metrics =
             [&](const Batch& batch) { return accuracy(model(batch.inputs), batch.targets); },
         .steps = steps,
         .shuffle = false,
         .speed_in = {"tokens", config.positions}});
    const Architecture architecture{config.heads};
    trainer.checkpoints().add("architecture", architecture);
    trainer.fit();
  });
}
