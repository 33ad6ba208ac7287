// Trains a multilayer perceptron on MNIST-format images, under any layout.

#include "images/idx.h"
#include "models/mlp.h"
#include "training/accuracy.h"
#include "training/synthetic.h"

using namespace samples;
using sg::dist::Batch;

int main(int argc, char** argv) {
  std::string folder;
  std::int64_t epochs = 5;
  double lr = 1e-3;
  sg::training::Settings settings{.batch = 64};
  sg::training::CommandLine flags(
      "Trains a 784-256-256-10 network with Adam.",
      "  train_mlp --data /usr/share/datasets/fashion-mnist --ranks 2\n");
  flags.text("--data", folder,
             "A folder of IDX files, gzipped or not; without it, 1,000 random samples");
  flags.integer("--epochs", epochs, "Passes over the data", 0);
  flags.real("--lr", lr, "Learning rate");
  flags.add(settings);
  if (const auto status = flags.parse(argc, argv)) return *status;

  return settings.run([&](sg::dist::ProcessGroup& world) {
    const auto dataset = [&](const std::string& part, std::uint64_t seed) {
      return folder.empty() ? noise(1000, Mlp::features, Mlp::classes, seed)
                            : read_mnist(folder, part, Mlp::features, Mlp::classes);
    };
    const sg::dist::Dataset test = dataset("t10k", 1);

    const auto model = sg::training::distribute<Mlp>(settings.layout, world, settings.recompute);
    sg::optim::Adam optimizer(model.parameters(), {.lr = lr});
    sg::training::Trainer trainer(
        model, optimizer, settings,
        {.data = dataset("train", 0),
         .validation = test,
         .loss = [&](const Batch& batch) { return model(batch.inputs, batch.targets); },
         .metrics =
             [&](const Batch& batch) { return accuracy(model(batch.inputs), batch.targets); },
         .epochs = epochs});
    trainer.fit();
  });
}
