// Trains a multilayer perceptron on MNIST-format images, under any layout.

#include "images/idx.h"
#include "models/mlp.h"
#include "training/synthetic.h"
#include "training/trainer.h"

using namespace samples;

int main(int argc, char** argv) {
  std::string folder;
  std::int64_t epochs = 5;
  double lr = 1e-3;
  TrainingFlags training(64);
  CommandLine flags("Trains a 784-256-256-10 network with Adam.",
                    "  train_mlp --data /usr/share/datasets/fashion-mnist --ranks 2\n");
  flags.text("--data", folder,
             "A folder of IDX files, gzipped or not; without it, 1,000 random samples");
  flags.integer("--epochs", epochs, "Passes over the data", 0);
  flags.real("--lr", lr, "Learning rate");
  training.add_to(flags);
  if (const auto status = flags.parse(argc, argv)) return *status;

  return training.layout.run([&](sg::dist::ProcessGroup& world) {
    const auto dataset = [&](const std::string& part, std::uint64_t seed) {
      return folder.empty() ? noise(1000, Mlp::features, Mlp::classes, seed)
                            : read_mnist(folder, part, Mlp::features, Mlp::classes);
    };
    const sg::dist::Dataset test = dataset("t10k", 1);

    sg::manual_seed(training.seed);
    const DistributedModel model = training.layout.distribute<Mlp>(training.recompute, world);
    sg::optim::Adam optimizer(model.module().parameters(), {.lr = lr});
    sg::dist::DataLoader loader(dataset("train", 0), model.data_group(),
                                training.loader(true, false));
    Trainer trainer(model, optimizer, world, training,
                    {.steps = epochs * loader.size(), .unit = "samples"});
    if (trainer.fit(loader)) trainer.finish(trainer.evaluate(test, true));
  });
}
