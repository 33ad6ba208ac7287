#include "shardgrad/distributed/training/trainer.h"

#include <cmath>
#include <limits>

#include "shardgrad/autograd/ops/creation.h"
#include "shardgrad/core/check.h"
#include "shardgrad/core/memory.h"
#include "shardgrad/core/random.h"
#include "shardgrad/distributed/launching/late_failure.h"
#include "shardgrad/distributed/state/trace.h"
#include "shardgrad/distributed/training/exact.h"
#include "shardgrad/distributed/training/memory_check.h"
#include "shardgrad/distributed/training/rates.h"
#include "shardgrad/distributed/training/records.h"
#include "shardgrad/distributed/training/reporter.h"
#include "shardgrad/distributed/training/review.h"
#include "shardgrad/distributed/training/saver.h"
#include "shardgrad/distributed/training/stop_signals.h"
#include "shardgrad/distributed/training/time_limit.h"
#include "shardgrad/optim/clip.h"

namespace shardgrad::training {

using detail::check;

namespace {

dist::DataLoaderOptions loading(const Settings& settings, const Layout& layout) {
  return {.global_batch = settings.batch,
          .seed = static_cast<std::uint64_t>(settings.seed),
          .num_workers = static_cast<int>(settings.workers),
          .balance = settings.balance && !layout.exact,  // `review` reports this conflict
          .microbatch = layout.microbatch};
}

dist::DataLoaderOptions loading(const Settings& settings, const Layout& layout, const Task& task) {
  dist::DataLoaderOptions options = loading(settings, layout);
  options.shuffle = task.shuffle;
  options.endless = task.endless && task.data.size() > 0;
  options.padded = task.padded;
  options.sample_weights = task.sample_weights;
  return options;
}

}  // namespace

class Trainer::Run {
 public:
  Run(DistributedModel model, optim::Optimizer& optimizer, Settings settings, Task task);

  std::optional<Scores> fit();
  /// If it is `stoppable`, a signal ends it, with no result.
  std::optional<Scores> evaluate(const dist::Dataset& dataset, bool stoppable);
  void say(const std::string& text) {
    if (reporter_) reporter_->say(text);
  }
  void stop() { stop_ = std::max(stop_, Stop::by_callback); }
  dist::Checkpointer& checkpoints() { return saver_.checkpoints(); }

 private:
  /// Reasons to stop, from the weakest to the strongest. The ranks agree on the strongest that any
  /// of them has. The time limit counts as a signal.
  enum class Stop : std::uint8_t { no, by_callback, by_signal };

  void resume();
  void claim_outputs();
  void train();
  /// One update from this rank's share of a global batch.
  StepRecord update(const dist::Batch& batch);
  /// Returns whether a validation ran, and gave the best score so far.
  bool validate_if_due();
  void save_if_due(bool best);
  /// Throws if the present weights give a loss that is not finite, on the last batch. An update can
  /// ruin the weights and still leave them finite, and such weights must not be saved or exported.
  void check_weights();
  void write_outputs();
  void agree_on_stopping();
  void report_end(const Scores& scores);
  void warn(const std::string& text) {
    if (reporter_) reporter_->warn(text);
  }
  bool validation_is_due() const {
    return settings_.eval_every > 0 && step_ % settings_.eval_every == 0 &&
           step_ > validations_.last_step;
  }
  bool done() const {
    return step_ >= steps_ || (settings_.stop_after > 0 && step_ >= settings_.stop_after) ||
           agreed_stop_ != Stop::no;
  }

  DistributedModel model_;
  const dist::ProcessGroup& world_ = model_.world();
  optim::Optimizer& optimizer_;
  Settings settings_;
  Task task_;
  dist::DataLoader loader_{task_.data, model_.data_group(),
                           loading(settings_, model_.layout(), task_)};
  std::int64_t steps_ = task_.steps.value_or(task_.epochs.value_or(0) * loader_.size());
  detail::Rates rates_{optimizer_, task_.schedule};
  optim::GradScaler scaler_{{.enabled = model_.layout().dtype() == float16}};
  detail::ValidationRecord validations_{task_.best_by};
  detail::DataRecord data_;
  detail::ExactRecord exact_{model_};
  std::optional<detail::Reporter> reporter_;  // on rank 0
  std::optional<StopSignals> signals_;
  detail::TimeLimit time_limit_{settings_.time_limit};
  detail::Saver saver_{world_, settings_, [this](const std::string& text) { warn(text); }};
  std::optional<dist::Trace> trace_;

  bool started_ = false;
  std::int64_t step_ = 0;
  std::optional<std::int64_t> saved_step_;
  std::optional<Scores> scores_;          // of the present weights
  std::optional<dist::Batch> unchecked_;  // the last batch, until the new weights have given a loss
  Stop stop_ = Stop::no;
  Stop agreed_stop_ = Stop::no;
};

Trainer::Run::Run(DistributedModel model, optim::Optimizer& optimizer, Settings settings, Task task)
    : model_(std::move(model)),
      optimizer_(optimizer),
      settings_(std::move(settings)),
      task_(std::move(task)) {
  const std::vector<std::string> warnings = detail::review(model_, optimizer_, settings_, task_);
  detail::check_step_fits(model_, optimizer_, settings_, task_);
  if (model_.layout().offload) optimizer_.offload(&model_.module());
  if (settings_.defers_signals()) signals_.emplace();
  if (world_.rank() == 0)
    reporter_.emplace(steps_, task_.speed_in, settings_.log, world_.backend() == "mpi");
  std::int64_t parameters = 0;
  for (const Tensor& parameter : model_.module().parameters())
    parameters += parameter.full_shape().numel();
  say(fmt::format("{} parameters; {}", parameters, model_.layout().describe(world_)));
  for (const std::string& warning : warnings) warn(warning);

  checkpoints().add("model", model_.module());
  checkpoints().add("optimizer", optimizer_);
  // Parts load in the order of their names, so the schedule sets the rates after the optimizer has
  // loaded its own.
  checkpoints().add("schedule", rates_, dist::Spread::replicated);
  checkpoints().add("scaler", scaler_, dist::Spread::replicated);
  checkpoints().add("loader", loader_);
  checkpoints().add("validations", validations_, dist::Spread::replicated);
  checkpoints().add("training_data", data_);
  checkpoints().add("exact_conditions", exact_, dist::Spread::replicated);
}

std::optional<Scores> Trainer::Run::fit() {
  check(!std::exchange(started_, true), "Trainer: fit runs once; make another Trainer to go on");
  if (world_.rank() == 0 && !(settings_.save + settings_.resume).empty()) data_.measure(task_);
  if (!settings_.resume.empty()) resume();
  claim_outputs();
  if (signals_) agree_on_stopping();
  // A signal may have cut short the validation of the step that was saved.
  if (const bool best = validate_if_due(); best || done()) save_if_due(best);
  train();
  write_outputs();

  const auto say_stopped = [&] {
    say(fmt::format("stopped after step {}{}", step_,
                    saved_step_ == step_ ? "; continue with --resume " + settings_.save : ""));
  };
  const bool early = step_ < steps_;
  if (early) say_stopped();
  if (!scores_ && agreed_stop_ != Stop::by_signal) scores_ = evaluate(task_.validation, true);
  if (agreed_stop_ == Stop::by_signal) {
    if (!early) say_stopped();
    detail::exit_with(static_cast<int>(settings_.stop_status));
    return std::nullopt;
  }
  report_end(*scores_);
  return scores_;
}

void Trainer::Run::resume() {
  // The job that this one replaces may still be writing its last checkpoint.
  if (!settings_.save.empty()) checkpoints().claim(settings_.save);
  const dist::Resumed resumed = checkpoints().resume(settings_.resume);
  for (const std::string& fault : resumed.damaged)
    warn("passing over a damaged checkpoint: " + fault);
  if (!resumed.step)
    return say(fmt::format("no checkpoint in {}; starting afresh", settings_.resume));
  step_ = *resumed.step;
  say(fmt::format("resuming after step {} from {}", step_, resumed.path.string()));
  if (settings_.save == settings_.resume) saved_step_ = step_;
  if (data_.has_changed())
    warn("the training data differs, in content or in order, from that of this checkpoint");
  for (const std::string& difference : exact_.differences()) warn(difference);
  for (const std::string& part : resumed.from_one_rank)
    warn(fmt::format("'{}' differed between the ranks of another layout; all get rank 0's", part));
}

void Trainer::Run::claim_outputs() {
  const std::int64_t bytes = settings_.compress || done()
                                 ? 1
                                 : detail::least_checkpoint_bytes(model_.module(), optimizer_);
  const auto hidden =
      settings_.save.empty() ? std::nullopt : checkpoints().claim(settings_.save, bytes);
  if (!reporter_) return;
  if (hidden) {
    const std::string old_log = reporter_->back_up_log();
    warn(fmt::format(
        "{} holds another run, which --resume {} continues until this run saves. Its checkpoints "
        "stay: to get it back later, pass --resume {}{}",
        settings_.save, settings_.save, hidden->string(),
        old_log.empty() ? "" : ". Its log is now " + old_log));
  } else if (!settings_.resume.empty()) {
    // A run that resumes in its own folder only repeats the steps that it had not saved, so their
    // lines need no backup.
    std::error_code absent;
    const bool in_place = std::filesystem::equivalent(settings_.save, settings_.resume, absent);
    if (reporter_->log_holds_more_than(in_place ? std::numeric_limits<std::int64_t>::max() : step_))
      warn(fmt::format("{} holds more than the {} steps behind this run; all of it is now in {}",
                       settings_.log, step_, reporter_->back_up_log()));
  }
  reporter_->open_log(step_, validation_is_due());
}

void Trainer::Run::train() {
  const detail::Scoped policy(detail::modes().policy, settings_.recompute_policy == "selective"
                                                          ? Recompute::selective
                                                          : Recompute::full);
  if (!settings_.trace.empty())
    trace_.emplace(world_, dist::TraceOptions{.title = model_.layout().describe(world_),
                                              .device = model_.device()});
  try {
    while (!done()) {
      for (const dist::Batch& batch : loader_) {
        const StepRecord record = update(batch);
        if (trace_) trace_->end_step(step_, record.loss);
        if (reporter_) reporter_->step(record, memory_stats(model_.device()).peak_bytes);
        if (task_.after_step) task_.after_step(record);
        rates_.keep_changes();
        if (signals_ || task_.after_step) agree_on_stopping();
        save_if_due(validate_if_due());
        if (done()) break;
      }
    }
  } catch (...) {
    saver_.confirm(true);  // nothing has shown that the weights being saved are bad
    throw;
  }
}

void Trainer::Run::write_outputs() {
  saver_.finish_background_save();
  if (task_.write_weights && (agreed_stop_ != Stop::by_signal || step_ >= steps_)) {
    check_weights();
    saver_.attempt(task_.write_weights);
  }
  if (trace_) saver_.attempt([&] { trace_->save(settings_.trace); });
  trace_.reset();
}

StepRecord Trainer::Run::update(const dist::Batch& batch) {
  const auto started = std::chrono::steady_clock::now();
  if (!saver_.awaits_confirmation()) unchecked_.reset();
  const BatchLoss loss = compute_gradients(model_, batch, task_.loss, &scaler_);
  // A background save may hold the weights that gave this loss. A finite loss shows that they are
  // sound, and saves a forward to check them.
  if (!std::isfinite(loss.mean)) check_weights();
  saver_.confirm(true);
  ++step_;
  scores_.reset();
  if (!settings_.save.empty() || task_.write_weights) unchecked_ = batch;
  check(std::isfinite(loss.mean), "the loss is {} at step {}: training has diverged", loss.mean,
        step_);
  if (step_ == 1 && loss.count == static_cast<double>(loss.samples) &&
      detail::has_ignored_targets(batch))
    warn(
        "targets of -100 are left out of a mean, but the loss does not say how many it counted; "
        "unless it returns a Total, the result depends on the layout");

  scaler_.unscale_(optimizer_);
  const std::vector<Tensor> parameters = optimizer_.parameters();
  const Tensor grad_norm = task_.clip > 0 ? optim::clip_grad_norm_(parameters, task_.clip)
                                          : optim::grad_norm(parameters);
  scaler_.step(optimizer_);
  scaler_.update();
  const double lr = rates_.next();
  rates_.step();

  const double norm = grad_norm.item();  // on a GPU, this waits for the update
  const bool skipped = scaler_.skipped();
  check(std::isfinite(norm) || skipped,
        "the gradient's norm is {} at step {}: training has diverged", norm, step_);
  const std::chrono::duration<double, std::milli> elapsed =
      std::chrono::steady_clock::now() - started;
  return {step_, loss.mean, norm, lr, elapsed.count(), loss.samples, skipped};
}

bool Trainer::Run::validate_if_due() {
  if (!validation_is_due() || agreed_stop_ == Stop::by_signal) return false;
  scores_ = evaluate(task_.validation, true);
  if (!scores_) return false;
  validations_.last_step = step_;
  unchecked_.reset();

  const auto score = scores_->find(task_.best_by);
  if (score == scores_->end())
    warn(fmt::format("no checkpoint can be the best: there is no score '{}'", task_.best_by));
  const double sign = task_.higher_is_better ? -1 : 1;
  const bool best = score != scores_->end() && std::isfinite(score->second) &&
                    (!validations_.best || sign * score->second < sign * *validations_.best);
  if (best) validations_.best = score->second;
  if (reporter_) reporter_->validation(step_, *scores_, best);
  if (task_.after_validation) {
    task_.after_validation(step_, *scores_);
    rates_.keep_changes();
    agree_on_stopping();
  }
  return best;
}

void Trainer::Run::save_if_due(bool best) {
  const bool periodic = settings_.save_every > 0 && step_ % settings_.save_every == 0;
  if (settings_.save.empty() || !(best || ((periodic || done()) && saved_step_ != step_))) return;
  // If the last background save failed, this one is made in the foreground. If that fails too, the
  // run stops.
  if (saver_.finish_background_save() && !done() && !settings_.sync_save)
    return saver_.save_in_background(step_, best);
  check_weights();
  if (saver_.save(step_, best)) {
    saved_step_ = step_;
  } else {
    agreed_stop_ = std::max(agreed_stop_, Stop::by_callback);
  }
}

void Trainer::Run::check_weights() {
  if (!unchecked_) return;
  Evaluation trial(model_, task_.loss);
  trial.add(*unchecked_);
  unchecked_.reset();
  const double loss = trial.scores()["val_loss"];
  saver_.confirm(std::isfinite(loss));
  check(std::isfinite(loss),
        "the loss is {} after step {}: training has diverged, and nothing was saved", loss, step_);
}

void Trainer::Run::agree_on_stopping() {
  const bool signalled = signals_ && (time_limit_.is_near() || StopSignals::received());
  const Stop own = std::max(signalled ? Stop::by_signal : stop_, agreed_stop_);
  const Tensor strongest = tensor(static_cast<std::int64_t>(own));
  world_.all_reduce_async(strongest, dist::ReduceOp::max, "whether to stop").wait();
  agreed_stop_ = static_cast<Stop>(strongest.item<std::int64_t>());
}

std::optional<Scores> Trainer::Run::evaluate(const dist::Dataset& dataset, bool stoppable) {
  // Data that is augmented gets the same random numbers in every validation.
  const detail::Scoped first_loop(detail::LoopHistory::current(), detail::LoopHistory());
  Evaluation evaluation(model_, task_.loss, task_.metrics);
  for (const dist::Batch& batch :
       dist::DataLoader(dataset, model_.data_group(), loading(settings_, model_.layout()))) {
    evaluation.add(batch);
    if (!stoppable || !signals_) continue;
    agree_on_stopping();
    if (agreed_stop_ == Stop::by_signal) return std::nullopt;
  }
  Scores scores = evaluation.scores();
  for (const auto& [name, value] : scores) {
    check(name != "step" && name != "loss" && name != "peak_bytes" &&
              (!model_.layout().exact || (name != "weights_hash" && name != "tensor_hashes")),
          "Trainer: a metric cannot be named {}, which the log uses itself", name);
    check(name != "val_loss" || std::isfinite(value),
          "the validation loss is {} after step {}: training has diverged", value, step_);
  }
  return scores;
}

void Trainer::Run::report_end(const Scores& scores) {
  std::vector<std::int64_t> own;
  for (const Device device : model_.layout().devices_for(world_))
    own.push_back(memory_stats(device).peak_bytes);
  const Tensor peaks = empty({world_.size() * std::ssize(own)}, {.dtype = int64});
  world_.all_gather(peaks, from_data(own));
  std::optional<dist::WeightsHash> hash;
  if (model_.layout().exact) hash = dist::weights_hash(model_.module());
  if (reporter_) reporter_->finish(scores, peaks.to_vector<std::int64_t>(), hash);
}

Trainer::Trainer(const DistributedModel& model, optim::Optimizer& optimizer,
                 const Settings& settings, Task task)
    : run_(std::make_unique<Run>(model, optimizer, settings, std::move(task))) {}

Trainer::~Trainer() = default;

dist::Checkpointer& Trainer::checkpoints() { return run_->checkpoints(); }
std::optional<Scores> Trainer::fit() { return run_->fit(); }
void Trainer::stop() { run_->stop(); }
void Trainer::say(const std::string& text) { run_->say(text); }

Scores Trainer::evaluate(const dist::Dataset& dataset) const {
  return *run_->evaluate(dataset, false);
}

}  // namespace shardgrad::training
