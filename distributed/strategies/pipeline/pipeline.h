#pragma once

#include <functional>
#include <limits>
#include <string>
#include <vector>

#include "shardgrad/distributed/groups/process_group.h"
#include "shardgrad/distributed/strategies/parallel.h"

namespace shardgrad::training {
class DistributedModel;
}

namespace shardgrad::dist {

enum class PipelineSchedule : std::uint8_t {
  /// All forwards, then all backwards. It holds every microbatch's activations.
  gpipe,
  /// 1F1B: as fast, and holds at most as many as there are stages.
  one_forward_one_backward,
};

struct PipelineAction {
  bool backward;
  std::int64_t microbatch;

  bool operator==(const PipelineAction&) const = default;
};

/// What one stage does in a step, in order.
std::vector<PipelineAction> pipeline_actions(PipelineSchedule schedule, int stage, int stages,
                                             std::int64_t microbatches);

/// The part of a model that one rank runs. By default, all of it.
struct Stage {
  bool first = true;  ///< it runs what comes before the blocks
  bool last = true;   ///< and what comes after
  std::int64_t begin = 0;
  std::int64_t end = std::numeric_limits<std::int64_t>::max();

  bool has(std::int64_t block) const;
};

/// Paths of modules or parameters. One that is both before and after is tied: two stages hold it.
struct PipelinePlan {
  std::vector<std::string> before;
  std::string blocks;  ///< a module whose children are the blocks
  std::vector<std::string> after;
};

/// Each rank of the group is one stage. With a single rank, a step is gradient accumulation.
class Pipeline {
 public:
  /// Runs this rank's stage on a microbatch. `input` is what the stage before returned, and
  /// undefined on the first. The last stage returns the weighted loss.
  using Forward = std::function<Tensor(std::int64_t microbatch, const Tensor& input)>;

  /// Inputs arrive on `device`.
  explicit Pipeline(ProcessGroup group, Device device = cpu,
                    PipelineSchedule schedule = PipelineSchedule::one_forward_one_backward);

  /// Cuts the blocks into stages with about equally many parameters, counting those after them, and
  /// drops what other stages own. Call it after `parallelize`, and before `DDP` or `FSDP`.
  void partition(nn::Module& model, const PipelinePlan& plan);
  const Stage& stage() const { return stage_; }

  /// Forward and backward of all microbatches. `model` averages its gradients in the last backward.
  template <class T>
  void step(const Parallel<T>& model, std::int64_t microbatches, const Forward& forward) const {
    check_parameters(*model);
    run(microbatches, forward, *model->nn::Module::call_settings());
    if (model.syncs()) settle_gradients();
  }

  /// One forward without gradients. Every stage gets what the last one returned.
  Tensor evaluate(const std::function<Tensor(const Tensor& input)>& forward) const;

 private:
  friend training::DistributedModel;
  void check_parameters(const nn::Module& model) const;
  void run(std::int64_t microbatches, const Forward& forward, nn::CallSettings& strategy) const;
  Tensor pass_on(const std::function<Tensor(const Tensor&)>& forward) const;
  void settle_gradients() const;
  void sum_tied_gradients() const;

  ProcessGroup group_;
  Device device_;
  PipelineSchedule schedule_;
  Stage stage_;
  std::vector<Tensor> tied_;
  std::vector<Tensor> tied_anywhere_;  // the same, on the stages in between too
  bool exact_ = false;                 // the first stage computes a tied weight's whole gradient
  std::vector<Tensor> placed_;         // of all stages
  std::shared_ptr<bool> tied_are_summed_ = std::make_shared<bool>();
};

}  // namespace shardgrad::dist
