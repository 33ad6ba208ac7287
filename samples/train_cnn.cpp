// Trains a small convolutional network on MNIST-format images. BatchNorm takes its statistics over
// all ranks, so the result does not depend on the number of ranks.

#include "images/idx.h"
#include "models/cnn.h"
#include "training/accuracy.h"
#include "training/synthetic.h"

using namespace samples;
using sg::dist::Batch;

int main(int argc, char** argv) {
  std::string folder;
  std::int64_t epochs = 2;
  double lr = 3e-3;
  std::string norm = "batch";
  sg::training::Settings settings{.batch = 64};
  sg::training::CommandLine flags(
      "Trains a network of two convolutions and two linear layers with Adam.",
      "  train_cnn --data /usr/share/datasets/fashion-mnist --ranks 2\n");
  flags.text("--data", folder,
             "A folder of IDX files, gzipped or not; without it, 1,000 random samples");
  flags.integer("--epochs", epochs, "Passes over the data", 0);
  flags.real("--lr", lr, "The first learning rate, which falls along a cosine to 0");
  flags.choice("--norm", norm,
               "BatchNorm, or GroupNorm, which suits --accumulate and --strategy dp",
               {"batch", "group"});
  flags.add(settings);
  if (const auto status = flags.parse(argc, argv)) return *status;

  return settings.run([&](sg::dist::ProcessGroup& world) {
    const auto dataset = [&](const std::string& part, std::uint64_t seed) {
      return folder.empty() ? noise(1000, Cnn::features, Cnn::classes, seed)
                            : read_mnist(folder, part, Cnn::features, Cnn::classes);
    };
    const sg::dist::Dataset train = dataset("train", 0);
    const std::int64_t steps = epochs * ((train.size() + settings.batch - 1) / settings.batch);

    const auto model = sg::training::distribute<Cnn>(
        settings.layout, world, norm == "batch" ? Cnn::Norm::batch : Cnn::Norm::group,
        settings.recompute);
    sg::optim::Adam optimizer(model.parameters(), {.lr = lr});
    sg::training::Trainer trainer(
        model, optimizer, settings,
        {.data = train,
         .validation = dataset("t10k", 1),
         .loss = [&](const Batch& batch) { return model(batch.inputs, batch.targets); },
         .metrics =
             [&](const Batch& batch) { return accuracy(model(batch.inputs), batch.targets); },
         .steps = steps,
         .schedule = sg::optim::warmup_cosine(0, steps)});
    trainer.fit();
  });
}
