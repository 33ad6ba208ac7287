#include "training/trainer.h"

#include <cmath>
#include <limits>

namespace samples {

void TrainingFlags::add_to(CommandLine& flags) {
  flags.section("Training");
  flags.integer("--batch", batch, "Samples per step, over all ranks and microbatches");
  flags.integer("--accumulate", accumulate, "Split each rank's share into this many microbatches");
  flags.toggle("--recompute", recompute, "Gradient checkpointing per block");
  flags.integer("--seed", seed, "Of the weights, the order of the data and dropout", 0,
                std::numeric_limits<std::int64_t>::max());
  flags.text("--log", log, "Write a line of JSON per step");
  layout.add_to(flags);
}

sg::dist::DataLoaderOptions TrainingFlags::loader(bool shuffle, bool endless) const {
  return {.global_batch = batch,
          .shuffle = shuffle,
          .seed = static_cast<std::uint64_t>(seed),
          .endless = endless};
}

void Trainer::start() {
  if (world_.rank() == 0)
    reporter_.emplace(plan_.steps, plan_.unit, flags_.log, world_.backend() == "mpi");
  std::int64_t parameters = 0;
  for (const sg::Tensor& parameter : model_.parameters()) parameters += parameter.numel();
  say(fmt::format("{} parameters; {}", parameters, flags_.layout.describe(world_)));
}

void Trainer::step(const sg::dist::Batch& batch) {
  const auto started = std::chrono::steady_clock::now();
  ++step_;
  optimizer_.zero_grad();
  const sg::Tensor loss_sum = sg::zeros({}, {.dtype = sg::float64, .device = device_});
  for (std::int64_t part = 0; part < flags_.accumulate; ++part) {
    const auto [inputs, targets, weight] = batch.microbatch(part, flags_.accumulate);
    const sg::Autocast precision(flags_.layout.dtype());
    const sg::Tensor loss = loss_(inputs.to(device_), targets.to(device_)) * weight;
    backward_(scaler_.scale(loss), part + 1 == flags_.accumulate);
    loss_sum += loss.detach();
  }
  const sg::Tensor items = sg::tensor(batch.samples > 0 ? batch.targets.numel() : 0,
                                      {.dtype = sg::float64, .device = device_});
  const sg::Tensor totals = sg::stack({loss_sum / world_.size(), items});
  sg::dist::Work totalling = world_.all_reduce_async(totals, sg::dist::ReduceOp::sum, "the loss");

  scaler_.unscale_(optimizer_);
  const std::vector<sg::Tensor> parameters = optimizer_.parameters();
  const sg::Tensor grad_norm = plan_.clip > 0 ? sg::optim::clip_grad_norm_(parameters, plan_.clip)
                                              : sg::optim::grad_norm(parameters);
  totalling.wait();
  const double loss = totals[0].item();
  require(std::isfinite(loss), "the loss is {} at step {}: training has diverged", loss, step_);
  scaler_.step(optimizer_);
  scaler_.update();

  if (!reporter_) return;
  const double norm = grad_norm.item();  // on a GPU, this waits for the step to end
  const std::chrono::duration<double, std::milli> elapsed =
      std::chrono::steady_clock::now() - started;
  reporter_->step({.step = step_,
                   .loss = loss,
                   .grad_norm = norm,
                   .lr = optimizer_.param_group().settings.at("lr"),
                   .ms = elapsed.count(),
                   .items = totals[1].item<std::int64_t>(),
                   .skipped = scaler_.skipped(),
                   .peak_bytes = sg::memory_stats(device_).peak_bytes});
}

Scores Trainer::evaluate(const sg::dist::Dataset& dataset, bool with_accuracy) {
  if (dataset.size() == 0) return {};
  const sg::NoGrad no_grad;
  const sg::Autocast precision(flags_.layout.dtype());
  model_.eval();
  const sg::Tensor sums = sg::zeros({2}, {.dtype = sg::float64, .device = device_});
  for (const sg::dist::Batch& batch :
       sg::dist::DataLoader(dataset, world_, flags_.loader(false, false))) {
    for (std::int64_t index = 0; index < flags_.accumulate; ++index) {
      const sg::dist::Batch part = batch.microbatch(index, flags_.accumulate);
      const sg::Tensor inputs = part.inputs.to(device_);
      const sg::Tensor targets = part.targets.to(device_);
      sums[0].add_(loss_(inputs, targets), part.samples);
      if (!with_accuracy) continue;
      const sg::Tensor right = sg::argmax(logits_(inputs), -1) == targets;
      sums[1].add_(right.to(sg::float64).mean(), part.samples);
    }
  }
  model_.train();
  world_.all_reduce(sums);
  const std::vector<double> means = (sums / dataset.size()).to_vector<double>();
  return {means[0], with_accuracy ? std::optional(means[1]) : std::nullopt};
}

void Trainer::finish(const Scores& scores) {
  const sg::Tensor peaks = sg::empty({world_.size()}, {.dtype = sg::int64});
  world_.all_gather(peaks, sg::tensor(sg::memory_stats(device_).peak_bytes));
  if (reporter_) reporter_->finish(scores, peaks.to_vector<std::int64_t>());
}

void Trainer::say(const std::string& text) {
  if (reporter_) reporter_->say(text);
}

}  // namespace samples
