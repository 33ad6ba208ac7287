#include "training/trainer.h"

#include <cmath>
#include <limits>

namespace samples {

namespace {

struct Heads {
  std::int64_t count;

  sg::StateDict state_dict() const { return {{"heads", sg::tensor(count)}}; }
  void load_state_dict(const sg::StateDict& state) const {
    const std::int64_t saved =
        state.contains("heads") ? state.at("heads").item<std::int64_t>() : count;
    require(saved == count, "its model has {} heads, not {}", saved, count);
  }
};

}  // namespace

void TrainingFlags::add_to(CommandLine& flags) {
  flags.section("Training");
  flags.integer("--batch", batch, "Samples per step, over all ranks and microbatches");
  flags.integer("--accumulate", accumulate, "Split each rank's share into this many microbatches");
  flags.toggle("--recompute", recompute, "Gradient checkpointing per block");
  flags.integer("--seed", seed, "Of the weights, the order of the data and dropout", 0,
                std::numeric_limits<std::int64_t>::max());
  flags.text("--log", log, "Write a line of JSON per step");
  flags.text("--trace", trace,
             "Write a Chrome trace of all ranks, for Perfetto and shardgrad report");
  flags.integer("--workers", workers, "Threads per rank that fetch batches ahead", 0, 1024);
  flags.toggle("--balance", balance, "Give faster ranks more of each batch");
  layout.add_to(flags);
  saving.add_to(flags);
}

sg::dist::DataLoaderOptions TrainingFlags::loader(bool shuffle, bool endless) const {
  return {.global_batch = batch,
          .shuffle = shuffle,
          .seed = static_cast<std::uint64_t>(seed),
          .endless = endless,
          .num_workers = static_cast<int>(workers),
          .balance = balance};
}

Trainer::Trainer(DistributedModel model, sg::optim::Optimizer& optimizer,
                 sg::dist::ProcessGroup world, TrainingFlags flags, TrainingPlan plan)
    : model_(std::move(model)),
      optimizer_(optimizer),
      world_(std::move(world)),
      flags_(std::move(flags)),
      plan_(std::move(plan)) {
  flags_.saving.check();
  // Ranks that share a model must divide each batch alike.
  require(!flags_.balance ||
              (flags_.layout.tp * flags_.layout.pp == 1 && flags_.layout.strategy != "dp"),
          "--balance cannot be combined with --tp, --pp or --strategy dp");
  if (!flags_.trace.empty() && world_.rank() == 0) {
    const std::filesystem::path path = std::filesystem::absolute(flags_.trace);
    require(is_directory(path.parent_path()) && (!exists(path) || is_regular_file(path)),
            "cannot write {}: it must be a file in a folder that exists", flags_.trace);
  }
  if (!flags_.saving.save.empty()) prepare_folder(flags_.saving.save);
  if (!flags_.saving.save.empty() || !flags_.trace.empty()) catch_stop_signals();
  if (world_.rank() == 0)
    reporter_.emplace(plan_.steps, plan_.unit, flags_.log, world_.backend() == "mpi");
  std::int64_t parameters = 0;
  for (const sg::Tensor& parameter : model_.module().parameters())
    parameters += parameter.full_shape().numel();
  say(fmt::format("{} parameters; {}", parameters, flags_.layout.describe(world_)));
}

bool Trainer::fit(sg::dist::DataLoader& loader) {
  const SavingFlags& saving = flags_.saving;
  sg::dist::Checkpointer checkpoints(
      world_, {.keep = static_cast<int>(saving.keep), .compress = saving.compress});
  const Heads heads{plan_.heads};
  checkpoints.add("architecture", heads);
  checkpoints.add("model", model_.module());
  checkpoints.add("optimizer", optimizer_);
  checkpoints.add("schedule", schedule_);
  checkpoints.add("scaler", scaler_);
  checkpoints.add("loader", loader);
  if (!saving.resume.empty()) resume(checkpoints);
  if (reporter_) reporter_->open_log(step_);

  const std::int64_t last =
      saving.stop_after > 0 ? std::min(saving.stop_after, plan_.steps) : plan_.steps;
  const auto done = [&] { return step_ >= last || interrupted_; };
  if (done() && !saving.save.empty() && saving.save != saving.resume)
    checkpoints.save(saving.save, step_);

  std::optional<sg::dist::Trace> trace;
  if (!flags_.trace.empty())
    trace.emplace(
        world_, sg::dist::TraceOptions{.title = flags_.layout.describe(world_), .device = device_});
  while (!done()) {
    for (const sg::dist::Batch& batch : loader) {
      const double loss = step(batch);
      if (trace) trace->end_step(step_, loss);
      if (!saving.save.empty() && (done() || (saving.every > 0 && step_ % saving.every == 0)))
        save(checkpoints, batch);
      if (done()) break;
    }
  }
  if (trace) trace->save(flags_.trace);
  if (interrupted_ || step_ < plan_.steps)
    say(fmt::format("stopped after step {}{}", step_,
                    saving.save.empty() ? "" : "; continue with --resume " + saving.save));
  return !interrupted_;
}

void Trainer::resume(sg::dist::Checkpointer& checkpoints) {
  // The state comes from the checkpoint, but rates and decays from the flags.
  std::vector<std::map<std::string, double>> settings(optimizer_.group_count());
  for (std::size_t i = 0; i < settings.size(); ++i)
    settings[i] = optimizer_.param_group(i).settings;
  sg::StateDict schedule = schedule_.state_dict();

  const sg::dist::Resumed resumed = checkpoints.resume(flags_.saving.resume);
  for (const std::string& fault : resumed.damaged) {
    if (reporter_) fmt::print(stderr, "warning: passing over a damaged checkpoint: {}\n", fault);
  }
  if (!resumed.step)
    return say(fmt::format("no checkpoint in {}; starting afresh", flags_.saving.resume));
  step_ = *resumed.step;
  say(fmt::format("resuming after step {} from {}", step_, resumed.path.string()));

  for (std::size_t i = 0; i < settings.size(); ++i)
    optimizer_.param_group(i).settings = settings[i];
  schedule["last_epoch"] = schedule_.state_dict().at("last_epoch");
  schedule_.load_state_dict(schedule);
}

sg::Tensor Trainer::compute_gradients(const sg::dist::Batch& batch) {
  sg::Tensor total = sg::zeros({}, {.dtype = sg::float64, .device = device_});
  optimizer_.zero_grad();
  model_.step(flags_.accumulate, [&](std::int64_t part, const sg::Tensor& received) {
    const auto [inputs, targets, weight] = batch.microbatch(part, flags_.accumulate);
    const sg::Autocast precision(flags_.layout.dtype());
    sg::Tensor output = model_.stage(received, inputs.to(device_), targets.to(device_));
    if (!model_.has_loss()) return output;
    const sg::Tensor loss = output * weight;
    if (model_.reports_loss()) total += loss.detach();
    return scaler_.scale(loss);
  });
  return total / model_.data_group().size();
}

double Trainer::step(const sg::dist::Batch& batch) {
  const auto started = std::chrono::steady_clock::now();
  ++step_;
  const sg::Tensor own_loss = compute_gradients(batch);
  // A signal may reach only some ranks, and all must stop after the same step.
  const std::int64_t items = batch.samples > 0 && model_.reports_loss() ? batch.targets.numel() : 0;
  const sg::Tensor counts = sg::tensor({items, std::int64_t{stop_requested() ? 1 : 0}},
                                       {.dtype = sg::float64, .device = device_});
  const sg::Tensor totals = sg::cat({own_loss.view({1}), counts});
  sg::dist::Work totalling = world_.all_reduce_async(totals, sg::dist::ReduceOp::sum, "the loss");

  scaler_.unscale_(optimizer_);
  const std::vector<sg::Tensor> parameters = optimizer_.parameters();
  const sg::Tensor grad_norm = plan_.clip > 0 ? sg::optim::clip_grad_norm_(parameters, plan_.clip)
                                              : sg::optim::grad_norm(parameters);
  scaler_.step(optimizer_);
  scaler_.update();
  const double lr = schedule_.lr();
  schedule_.step();

  totalling.wait();
  const std::vector<double> sums = totals.to_vector<double>();  // on a GPU, this waits for the step
  const double norm = grad_norm.item();
  require(std::isfinite(sums[0]), "the loss is {} at step {}: training has diverged", sums[0],
          step_);
  require(std::isfinite(norm) || scaler_.skipped(),
          "the gradient's norm is {} at step {}: training has diverged", norm, step_);
  interrupted_ = sums[2] > 0;

  if (!reporter_) return sums[0];
  const std::chrono::duration<double, std::milli> elapsed =
      std::chrono::steady_clock::now() - started;
  reporter_->step({.step = step_,
                   .loss = sums[0],
                   .grad_norm = norm,
                   .lr = lr,
                   .ms = elapsed.count(),
                   .items = static_cast<std::int64_t>(sums[1]),
                   .skipped = scaler_.skipped(),
                   .peak_bytes = sg::memory_stats(device_).peak_bytes});
  return sums[0];
}

void Trainer::save(sg::dist::Checkpointer& checkpoints, const sg::dist::Batch& latest) {
  // An update can ruin the weights and leave them finite. Those must not become the newest.
  const sg::Tensor sums = score(latest, false);
  world_.all_reduce(sums);
  require(std::isfinite(sums[0].item()),
          "the loss is {} after step {}: training has diverged, and nothing was saved",
          sums[0].item(), step_);
  checkpoints.save(flags_.saving.save, step_);
}

sg::Tensor Trainer::score(const sg::dist::Batch& batch, bool with_accuracy) const {
  const sg::Autocast precision(flags_.layout.dtype());
  sg::Tensor sums = sg::zeros({2}, {.dtype = sg::float64, .device = device_});
  model_.module().eval();
  for (std::int64_t index = 0; index < flags_.accumulate; ++index) {
    const sg::dist::Batch part = batch.microbatch(index, flags_.accumulate);
    const sg::Tensor inputs = part.inputs.to(device_);
    const sg::Tensor targets = part.targets.to(device_);
    sums[0].add_(model_.infer(inputs, targets), part.samples);
    if (!with_accuracy) continue;
    const sg::Tensor right = sg::argmax(model_.infer(inputs), -1) == targets;
    sums[1].add_(right.to(sg::float64).mean(), part.samples);
  }
  model_.module().train();
  return sums;
}

Scores Trainer::evaluate(const sg::dist::Dataset& dataset, bool with_accuracy) const {
  if (dataset.size() == 0) return {};
  const sg::Tensor sums = sg::zeros({2}, {.dtype = sg::float64, .device = device_});
  for (const sg::dist::Batch& batch :
       sg::dist::DataLoader(dataset, model_.data_group(), flags_.loader(false, false)))
    sums += score(batch, with_accuracy);
  model_.data_group().all_reduce(sums);
  const std::vector<double> means = (sums / dataset.size()).to_vector<double>();
  require(std::isfinite(means[0]), "the validation loss is {} after step {}: training has diverged",
          means[0], step_);
  return {means[0], with_accuracy ? std::optional(means[1]) : std::nullopt};
}

void Trainer::finish(const Scores& scores) {
  std::vector<std::int64_t> own;
  for (const sg::Device device : flags_.layout.devices_for(world_))
    own.push_back(sg::memory_stats(device).peak_bytes);
  const sg::Tensor peaks = sg::empty({world_.size() * std::ssize(own)}, {.dtype = sg::int64});
  world_.all_gather(peaks, sg::from_data(own));
  if (reporter_) reporter_->finish(scores, peaks.to_vector<std::int64_t>());
}

void Trainer::say(const std::string& text) {
  if (reporter_) reporter_->say(text);
}

}  // namespace samples
