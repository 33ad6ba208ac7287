#include "shardgrad/distributed/training/review.h"

#include <set>

#include "shardgrad/autograd/ops/elementwise.h"
#include "shardgrad/autograd/ops/losses.h"
#include "shardgrad/autograd/ops/reductions.h"
#include "shardgrad/autograd/tensor_impl.h"
#include "shardgrad/core/file.h"
#include "shardgrad/core/random.h"
#include "shardgrad/distributed/state/folder.h"
#include "shardgrad/nn/cross_sample.h"

namespace shardgrad::detail {
namespace {

void check_task(const training::Task& task) {
  check(task.loss != nullptr, "Trainer: the task has no loss");
  check(task.steps.has_value() != task.epochs.has_value(),
        "Trainer: the task needs either steps or epochs");
  const std::int64_t length = task.steps.value_or(task.epochs.value_or(0));
  check(length >= 0 && task.clip >= 0,
        "Trainer: steps, epochs and clip cannot be negative, got {} and a clip of {}", length,
        task.clip);
  check(length == 0 || task.data.size() > 0, "Trainer: the task's data has no samples");
}

void check_settings(const training::Settings& settings, const training::Layout& layout) {
  check(std::min({settings.eval_every, settings.save_every, settings.stop_after}) >= 0,
        "Trainer: eval_every, save_every and stop_after cannot be negative, got {}, {} and {}",
        settings.eval_every, settings.save_every, settings.stop_after);
  check(!settings.save.empty() || (settings.save_every == 0 && !settings.compress),
        "{} needs --save", settings.compress ? "--compress" : "--save-every");
  check(settings.time_limit >= 0 && (settings.time_limit == 0 || !settings.save.empty()),
        "--time-limit must be positive, and needs --save");
  // Each empty microbatch still costs a forward and a backward.
  check(layout.accumulate <= std::max<std::int64_t>(settings.batch, 4096),
        "--accumulate {} is over the limit, which is --batch ({}) or 4096, whichever is larger",
        layout.accumulate, settings.batch);
  check(settings.recompute_policy == "full" || settings.recompute_policy == "selective",
        "Trainer: recompute_policy must be full or selective, got '{}'", settings.recompute_policy);
  check(settings.recompute || settings.recompute_policy == "full",
        "--recompute-policy needs --recompute");
  check(!settings.balance || layout.cp == 1, "--balance cannot be combined with --cp");
  check(!settings.balance || !layout.exact,
        "--exact cannot be combined with --balance, which divides each batch by timing");
  // Ranks that share a model must divide each batch alike.
  check(!settings.balance || (layout.tp * layout.pp == 1 && layout.strategy != "dp"),
        "--balance cannot be combined with --tp, --pp or --strategy dp");
}

void check_writable(const std::filesystem::path& file) {
  const std::filesystem::path path = absolute(file);
  check(is_directory(path.parent_path()) && (!exists(path) || is_regular_file(path)),
        "cannot write {}: it must be a file in a folder that exists", file.string());
  AtomicFile trial(file);  // it is never committed, so it leaves nothing behind
  trial.write(std::array{std::byte{0}});
}

void check_outputs(const training::Settings& settings) {
  if (!settings.trace.empty()) check_writable(settings.trace);
  std::error_code unknown;  // a bad path is reported later, when the log is opened
  for (const std::string& output : {settings.log, settings.trace}) {
    const std::filesystem::path file = std::filesystem::canonical(output, unknown);
    const bool is_manifest =
        file.filename() == manifest_name && exists(file.parent_path() / shard_name(0), unknown);
    check(!is_manifest && !is_shard_name(file.filename().string()),
          "{} is part of a checkpoint, and would be overwritten", output);
  }
  const std::filesystem::path log =
      std::filesystem::weakly_canonical(std::filesystem::absolute(settings.log, unknown), unknown);
  if (log.empty()) return;
  if (!exists(log, unknown) || is_regular_file(log, unknown)) check_room(log.parent_path(), 1);
  check(settings.trace.empty() ||
            log != weakly_canonical(std::filesystem::absolute(settings.trace), unknown),
        "--log and --trace are the same file, {}", settings.log);
}

/// Refuses an optimizer's parameter that is outside the model: no strategy would average its
/// gradient, and no checkpoint would save it.
void check_parameters(const nn::Module& model, const optim::Optimizer& optimizer) {
  std::set<const TensorImpl*> own;
  for (const Tensor& parameter : model.parameters()) own.insert(&impl_of(parameter));
  for (const Tensor& parameter : optimizer.parameters()) {
    check(own.contains(&impl_of(parameter)),
          "Trainer: the optimizer has a parameter of shape {} that is not part of the model",
          parameter.shape());
  }
}

}  // namespace

std::vector<std::string> review(const training::DistributedModel& model,
                                const optim::Optimizer& optimizer,
                                const training::Settings& settings, const training::Task& task) {
  check_task(task);
  check_settings(settings, model.layout());
  check_parameters(model.module(), optimizer);
  check(settings.eval_every == 0 || task.validation.size() > 0,
        "--eval-every needs validation samples, and there are none");
  if (model.world().rank() == 0) check_outputs(settings);

  std::vector<std::string> warnings;
  if (!settings.resume.empty() && settings.save.empty() && task.steps != 0 && task.epochs != 0)
    warnings.emplace_back("--resume without --save: no checkpoint of this run will be written");
  if (model.layout().exact && model.layout().accumulate > 1)
    warnings.emplace_back(
        "--accumulate has no effect with --exact: --microbatch divides the batch");
  if (model.layout().offload && model.device().type == DeviceType::cpu)
    warnings.emplace_back("--offload has no effect on the CPU, where the state is on the host");
  for (const nn::Module* module : nn::cross_sample_modules(model.module())) {
    if (model.layout().accumulate == 1 || model.layout().exact || !module->training()) continue;
    warnings.push_back(fmt::format(
        "BatchNorm ('{}') takes its statistics over each microbatch and not over the whole batch, "
        "so the result depends on --accumulate and on the number of ranks",
        module->path()));
    break;
  }
  return warnings;
}

bool has_ignored_targets(const dist::Batch& batch) {
  if (batch.microbatches() > 0) {
    const Scoped same_position(Generator::current().batch, Generator::current().batch);
    return has_ignored_targets(batch.microbatch(0, batch.microbatches()));
  }
  return batch.targets.defined() && batch.targets.dtype() == int64 &&
         any(batch.targets == CrossEntropyOptions().ignore_index).item<bool>();
}

}  // namespace shardgrad::detail
