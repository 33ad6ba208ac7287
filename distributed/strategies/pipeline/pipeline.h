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

/// The order in which a stage runs the forwards and backwards of a step's microbatches.
enum class PipelineSchedule : std::uint8_t {
  /// All forwards, then all backwards. It holds every microbatch's activations.
  gpipe,
  /// 1F1B: after the first few forwards, forwards and backwards alternate. It is as fast as GPipe,
  /// and holds the activations of at most as many microbatches as there are stages.
  one_forward_one_backward,
};

/// One forward or one backward of one microbatch.
struct PipelineAction {
  bool backward;            ///< false for a forward
  std::int64_t microbatch;  ///< counted from 0 in each step

  bool operator==(const PipelineAction&) const = default;
};

/// What one stage does in a step, in order.
std::vector<PipelineAction> pipeline_actions(PipelineSchedule schedule, int stage, int stages,
                                             std::int64_t microbatches);

/// The part of a model that one rank runs. By default, all of it.
struct Stage {
  bool first = true;       ///< it runs what comes before the blocks
  bool last = true;        ///< it runs what comes after the blocks
  std::int64_t begin = 0;  ///< its first block
  std::int64_t end = std::numeric_limits<std::int64_t>::max();  ///< one past its last block

  /// Whether this stage runs that block. A model's `forward` asks it before each block.
  bool has(std::int64_t block) const;
};

/// Where a model may be cut, as paths of modules or parameters. A parameter that is both before and
/// after the blocks is tied: the first and last stages both hold it.
struct PipelinePlan {
  std::vector<std::string> before;  ///< what the first stage runs before its blocks
  std::string blocks;               ///< a module whose children are the blocks
  std::vector<std::string> after;   ///< what the last stage runs after its blocks
};

/// Pipeline parallelism: each rank of the group runs one stage of a model, and microbatches pass
/// through the stages in turn. With a single rank, a step is gradient accumulation.
class Pipeline {
 public:
  /// Runs this rank's stage on a microbatch. `input` is what the stage before returned, and
  /// undefined on the first. The last stage returns the weighted loss.
  using Forward = std::function<Tensor(std::int64_t microbatch, const Tensor& input)>;

  /// Inputs arrive on `device`.
  explicit Pipeline(ProcessGroup group, Device device = cpu,
                    PipelineSchedule schedule = PipelineSchedule::one_forward_one_backward);

  /// Cuts the blocks into stages with about equally many parameters, and drops what other stages
  /// own. The parameters of `plan.after` count towards the last stage. Call it after `parallelize`,
  /// and before `DDP` or `FSDP`.
  void partition(nn::Module& model, const PipelinePlan& plan);
  /// This rank's stage. Its range of blocks is set by `partition`, and until then is all of them.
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
  /// @cond
  friend training::DistributedModel;
  /// @endcond
  void check_parameters(const nn::Module& model) const;
  void run(std::int64_t microbatches, const Forward& forward, nn::CallSettings& strategy) const;
  Tensor pass_on(const std::function<Tensor(const Tensor&)>& forward) const;
  void settle_gradients() const;
  void sum_tied_gradients() const;

  ProcessGroup group_;
  Device device_;
  PipelineSchedule schedule_;
  Stage stage_;
  std::vector<Tensor> tied_;           // the tied weights that this stage holds
  std::vector<Tensor> tied_anywhere_;  // all tied weights, listed on every stage
  bool exact_ = false;                 // the first stage computes a tied weight's whole gradient
  std::vector<Tensor> placed_;         // the parameters and buffers of all stages
  std::shared_ptr<bool> tied_are_summed_ = std::make_shared<bool>();
};

}  // namespace shardgrad::dist
