#include "shardgrad/distributed/training/model.h"

#include <atomic>

#include "shardgrad/autograd/checkpoint.h"
#include "shardgrad/autograd/tensor_impl.h"
#include "shardgrad/core/check.h"
#include "shardgrad/distributed/strategies/ordered_sum.h"
#include "shardgrad/distributed/strategies/replicas.h"
#include "shardgrad/distributed/training/exact.h"
#include "shardgrad/distributed/training/memory_check.h"
#include "shardgrad/kernels/same_bits.h"

namespace shardgrad::training {

using detail::check;

namespace {

/// The exception that carries an earlier stage's activations out of the user's loss function. It
/// skips the rest of that function, which needs the last stage's output. So one loss function
/// serves every layout.
struct StageOutput {
  Tensor activations;
};

/// The dimensions with the most traffic come last, between neighbouring ranks. If `cp` is given as
/// 1, the ranks that split a sequence are part of the data-parallel dimension.
dist::Mesh mesh_for(const Layout& layout, const dist::ProcessGroup& world, std::int64_t cp) {
  std::vector<dist::MeshDimension> dimensions{{"pp", static_cast<int>(layout.pp)}, {"dp", -1}};
  if (cp > 1) dimensions.push_back({"cp", static_cast<int>(cp)});
  dimensions.push_back({"tp", static_cast<int>(layout.tp)});
  return {world, dimensions};
}

}  // namespace

struct DistributedModel::Calls {
  /// One run of the user's loss.
  struct Microbatch {
    Tensor received;  // undefined on the first stage
    bool called_model = false;
  };
  std::optional<Microbatch> microbatch;
  bool in_step = false;
  std::atomic<bool> averaged_a_scalar = false;  // replicas run on threads of their own
};

DistributedModel::DistributedModel(const Layout& layout, const dist::ProcessGroup& world)
    : layout_(layout),
      same_bits_(layout.exact ? kernels::ask_for_same_bits() : nullptr),
      world_(world),
      strategy_(layout.strategy_for(world)),
      device_(layout.device_for(world)),
      mesh_(mesh_for(layout, world, layout.cp)),
      pipeline_(mesh_["pp"], device_,
                layout.schedule == "gpipe" ? dist::PipelineSchedule::gpipe
                                           : dist::PipelineSchedule::one_forward_one_backward),
      calls_(std::make_shared<Calls>()) {}

bool DistributedModel::reports_loss() const {
  return stage().last && mesh_["tp"].rank() == 0 && (layout_.cp == 1 || mesh_["cp"].rank() == 0);
}

void DistributedModel::check_size(const nn::Module& model) const {
  detail::check_weights_fit(model, layout_, world_);
}

void DistributedModel::split(nn::Module& model, const ModelPlan& plan) {
  const bool has_tensor_plan = !plan.tensor.empty();
  const bool has_pipeline_plan = !plan.pipeline.blocks.empty();
  check(has_tensor_plan || has_pipeline_plan || layout_.tp * layout_.pp == 1,
        "this model has no plan for --tp or --pp");
  check(has_tensor_plan || layout_.tp == 1, "this model has no plan for --tp");
  check(has_pipeline_plan || layout_.pp == 1, "this model has no plan for --pp");
  check(!plan.sequence.after.empty() || (layout_.cp == 1 && !layout_.sequence_parallel),
        "this model has no plan for {}", layout_.cp > 1 ? "--cp" : "--sequence-parallel");
  model.to(device_);
  if (has_tensor_plan) dist::parallelize(model, mesh_["tp"], plan.tensor);
  if (layout_.cp > 1) dist::split_context(model, mesh_["cp"], plan.sequence);
  if (layout_.sequence_parallel) dist::split_sequence(model, mesh_["tp"], plan.sequence);
  positions_dim_ = plan.sequence.dim;
  if (has_pipeline_plan) pipeline_.partition(model, plan.pipeline);
}

dist::FSDPOptions DistributedModel::sharding(const ModelPlan& plan) const {
  using enum dist::ShardingStrategy;
  // FSDP gathers the weights in 16 bits, with two exceptions. ZeRO-1 and ZeRO-2 keep the weights
  // whole, so a 16-bit copy would only add memory. And an exact run must match DDP, which does not
  // round the weights of norms and embeddings.
  const bool lowered =
      layout_.dtype() != float32 && !strategy_.starts_with("zero") && !layout_.exact;
  // An exact run reduces every microbatch, so ZeRO-1's whole gradients would be of no use.
  const dist::ShardingStrategy first_stage = layout_.exact ? zero2 : zero1;
  return {
      .auto_wrap_policy = plan.units,
      .mixed_precision = {.param_dtype = lowered ? std::optional(layout_.dtype()) : std::nullopt},
      .sharding_strategy = strategy_ == "zero1"   ? first_stage
                           : strategy_ == "zero2" ? zero2
                                                  : full,
      .shard_size = static_cast<int>(layout_.shard_size)};
}

void DistributedModel::attach_strategy(const std::shared_ptr<nn::Module>& model,
                                       const ModelPlan& plan) {
  if (layout_.exact) return sum_in_order(model, plan);
  if (strategy_ == "single") return;
  // Ranks that split a sequence each have a term of the gradient, as those with other samples do.
  // So the strategy spans both, and shards the state over both.
  const dist::ProcessGroup group =
      layout_.cp > 1 ? mesh_for(layout_, world_, 1)["dp"] : data_group();
  if (strategy_ == "ddp") {
    detail::attach_ddp(model, group, {.bucket_cap_mb = layout_.bucket_mb});
  } else {
    detail::attach_fsdp(model, group, sharding(plan));
  }
  if (layout_.cp > 1) detail::connect_cross_sample_modules(*model, data_group());
}

Tensor DistributedModel::with_split_positions(const Tensor& received) const {
  if (received.dim() < -positions_dim_) return received;
  // The input has a callback for its first use, which starts this stage's random numbers. Splitting
  // must not count as that use, so the callback is moved to the split tensor.
  auto on_first_use = std::move(detail::impl_of(received).pending);
  Tensor x = received;
  if (layout_.cp > 1) x = dist::split_context(x, mesh_["cp"], positions_dim_);
  if (layout_.sequence_parallel) x = dist::split_sequence(x, mesh_["tp"], positions_dim_);
  detail::impl_of(x).pending = std::move(on_first_use);
  return x;
}

void DistributedModel::sum_in_order(const std::shared_ptr<nn::Module>& model,
                                    const ModelPlan& plan) {
  detail::check_ranks_are_alike(world_, device_);
  if (layout_.offload) detail::check_ranks_are_alike(world_, cpu);
  pipeline_.exact_ = true;
  const bool is_whole = strategy_ == "single" || strategy_ == "ddp";
  const int shard_size =
      strategy_ == "hsdp" ? static_cast<int>(layout_.shard_size) : data_group().size();
  ordered_ = std::make_shared<detail::OrderedSum>(
      data_group(), is_whole ? 1 : shard_size,
      [calls = calls_] { return calls->in_step && !calls->microbatch; });
  if (is_whole) {
    detail::attach_ddp(model, data_group(), {.bucket_cap_mb = layout_.bucket_mb}, ordered_);
  } else {
    detail::attach_fsdp(model, data_group(), sharding(plan), ordered_);
  }
  detail::refuse_batch_statistics(*model);
}

void DistributedModel::adopt(std::shared_ptr<nn::Module> model) {
  module_ = std::move(model);
  if (layout_.devices_for(world_).size() == 1) return;
  module_->register_forward_hook([calls = calls_](std::vector<Tensor>& outputs) {
    if (std::ranges::count(outputs, 0, &Tensor::dim) > 0) calls->averaged_a_scalar = true;
  });
}

bool DistributedModel::has_averaged_a_scalar() const {
  return calls_->averaged_a_scalar.exchange(false);
}

void DistributedModel::step(const std::function<Tensor(std::int64_t)>& loss) const {
  check(!layout_.exact,
        "--exact: step cannot know the microbatches; take the gradients with compute_gradients");
  run_microbatches(layout_.accumulate, loss);
}

void DistributedModel::run_microbatches(std::int64_t count,
                                        const std::function<Tensor(std::int64_t)>& loss) const {
  const detail::Scoped stepping(calls_->in_step, true);
  if (ordered_) ordered_->begins_step = true;
  step_(count, [&](std::int64_t microbatch, const Tensor& received) {
    return run_until_output(received, [&] { return loss(microbatch); });
  });
}

Tensor DistributedModel::evaluate(const std::function<Tensor()>& score) const {
  return pipeline_.evaluate(
      [&](const Tensor& received) { return run_until_output(received, score); });
}

Tensor DistributedModel::run_until_output(const Tensor& received,
                                          const std::function<Tensor()>& loss) const {
  const detail::Scoped running(calls_->microbatch, std::optional(Calls::Microbatch{received}));
  try {
    Tensor result = loss();
    check(layout_.pp == 1 || (calls_->microbatch->called_model && stage().last),
          "--pp: the loss must call the model that distribute returned, outside any catch (...)");
    return result;
  } catch (const StageOutput& output) {
    return output.activations;
  }
}

Tensor DistributedModel::call_stage(const Tensor& input,
                                    const std::function<Tensor(const Tensor&)>& forward) const {
  if (layout_.pp == 1) return forward(input);
  check(!is_recomputing(), "--pp: checkpoint the model's blocks, and not the whole model");
  const auto own_stage = [&](const Tensor& received) {
    return forward(stage().first ? input : with_split_positions(received));
  };
  if (!calls_->microbatch) return pipeline_.evaluate(own_stage);

  check(!std::exchange(calls_->microbatch->called_model, true),
        "--pp: the loss may call the model only once");
  Tensor output = own_stage(calls_->microbatch->received);
  if (!stage().last) throw StageOutput{output};  // NOLINT(bugprone-std-exception-baseclass)
  return output;
}

void DistributedModel::expect_one_stage() const {
  check(layout_.pp == 1,
        "--pp: the model needs a forward that takes a dist::Stage before these arguments, and "
        "returns a tensor");
}

}  // namespace shardgrad::training
