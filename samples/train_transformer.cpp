// Teaches a Transformer encoder to sort sequences, under any layout.

#include "models/encoder.h"
#include "training/synthetic.h"
#include "training/trainer.h"

using namespace samples;

int main(int argc, char** argv) {
  EncoderConfig config{.positions = 128};
  std::int64_t steps = 100;
  std::int64_t held_out = 64;
  double lr = 1e-4;
  TrainingFlags training(8);
  CommandLine flags("Trains a Transformer encoder with AdamW to sort random sequences.",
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
  training.add_to(flags);
  if (const auto status = flags.parse(argc, argv)) return *status;
  config.recompute = training.recompute;

  return training.layout.run([&](sg::dist::ProcessGroup& world) {
    const auto task = [&](std::int64_t size, std::uint64_t seed) {
      return sorting_task(size, config.positions, config.vocab, seed);
    };
    constexpr std::int64_t never_repeats = std::int64_t{1} << 50;

    sg::manual_seed(training.seed);
    const DistributedModel model = training.layout.distribute<Encoder>(config, world);
    sg::optim::AdamW optimizer(model.module().parameters(), {.lr = lr});
    sg::dist::DataLoader loader(task(never_repeats, training.seed), model.data_group(),
                                training.loader(false, false));
    Trainer trainer(model, optimizer, world, training, {.steps = steps, .heads = config.heads});
    if (trainer.fit(loader)) trainer.finish(trainer.evaluate(task(held_out, ~training.seed), true));
  });
}
