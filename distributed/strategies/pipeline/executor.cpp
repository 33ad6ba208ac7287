#include <algorithm>

#include "shardgrad/autograd/ops/creation.h"
#include "shardgrad/autograd/ops/elementwise.h"
#include "shardgrad/autograd/sharding.h"
#include "shardgrad/autograd/split.h"
#include "shardgrad/autograd/tensor_impl.h"
#include "shardgrad/core/random.h"
#include "shardgrad/distributed/groups/differentiable.h"
#include "shardgrad/distributed/strategies/pipeline/pipeline.h"
#include "shardgrad/distributed/strategies/pipeline/tied_relay.h"
#include "shardgrad/distributed/strategies/replicas.h"

// Runs a pipeline's step. `pipeline_actions` lists a stage's forwards and backwards, and
// `Pipeline::run` carries them out. Activations go to the next stage in `pass_on`, through the
// differentiable `send` and `recv`, so backward sends their gradients back by itself.
namespace shardgrad::dist {

using detail::check;
using detail::Generator;

namespace {

Tensor as_tensor(const Generator::DrawsByModule& counts) {
  std::vector<std::int64_t> pairs;
  for (const auto& [module, count] : counts)
    pairs.insert(pairs.end(),
                 {static_cast<std::int64_t>(module), static_cast<std::int64_t>(count)});
  return from_data(pairs);
}

Generator::DrawsByModule counts_in(const Tensor& tensor) {
  const std::vector<std::int64_t> pairs = tensor.to_vector<std::int64_t>();
  Generator::DrawsByModule counts;
  for (std::size_t i = 0; i < pairs.size(); i += 2) counts[pairs[i]] = pairs[i + 1];
  return counts;
}

/// An extra root for backward, which calls `callback`, if there is one, before any op runs. It lets
/// DDP or FSDP take part even in a backward that reaches none of their parameters.
Tensor root_that_calls(const std::function<void()>& callback) {
  Tensor root = zeros({}, {.requires_grad = true});
  if (callback) root.register_post_accumulate_grad_hook(callback);
  return root;
}

}  // namespace

std::vector<PipelineAction> pipeline_actions(PipelineSchedule schedule, int stage, int stages,
                                             std::int64_t microbatches) {
  check(stage >= 0 && stage < stages && microbatches > 0,
        "Pipeline: there is no stage {} of {} with {} microbatches", stage, stages, microbatches);
  // The schedules differ only in how far the forwards run ahead.
  const std::int64_t lead = schedule == PipelineSchedule::gpipe ? microbatches : stages - 1 - stage;
  std::vector<PipelineAction> actions;
  for (std::int64_t i = 0; i < microbatches + lead; ++i) {
    if (i < microbatches) actions.push_back({false, i});
    if (i >= lead) actions.push_back({true, i - lead});
  }
  return actions;
}

bool Stage::has(std::int64_t block) const {
  if (block < begin || block >= end) return false;
  // The model is about to run one of this stage's blocks. From here on, each module counts its
  // random draws on from where the earlier stages stopped.
  if (const auto& earlier = Generator::current().earlier) earlier->in_use = true;
  return true;
}

Pipeline::Pipeline(ProcessGroup group, Device device, PipelineSchedule schedule)
    : group_(std::move(group)),
      device_(device),
      schedule_(schedule),
      stage_{group_.rank() == 0, group_.rank() == group_.size() - 1} {}

Tensor Pipeline::pass_on(const std::function<Tensor(const Tensor&)>& forward) const {
  // A module that several stages call, such as one Dropout for all blocks, must not start counting
  // its draws anew on each. So the counts travel with the microbatch.
  Generator& generator = Generator::current();
  const auto earlier = std::make_shared<Generator::EarlierDraws>();
  Tensor input;
  if (!stage_.first) {
    input = recv(group_.rank() - 1, group_, device_);
    detail::impl_of(input).source = detail::Source::samples;
    earlier->counts = counts_in(recv(group_.rank() - 1, group_));
    detail::on_first_use(input, [earlier] { earlier->in_use = true; });
  }
  const detail::Scoped<std::shared_ptr<Generator::EarlierDraws>> going_on(generator.earlier,
                                                                          earlier);
  Tensor output = make_whole(forward(input));
  if (stage_.last) return output;
  output = send(output, group_.rank() + 1, group_);
  Generator::DrawsByModule counts = earlier->counts;
  for (const auto& [module, count] : generator.batch.draws_by_module)
    counts[module] = std::max(counts[module], count);
  send(as_tensor(counts), group_.rank() + 1, group_);
  return output;
}

void Pipeline::run(std::int64_t microbatches, const Forward& forward,
                   nn::CallSettings& strategy) const {
  const std::vector<PipelineAction> actions =
      pipeline_actions(schedule_, group_.rank(), group_.size(), microbatches);
  // After the previous step, the first and last stages both hold a tied weight's summed gradient.
  // If the program accumulates on top of that, only one may keep it, or it would be counted twice.
  if (std::exchange(*tied_are_summed_, false) && stage_.last) {
    for (const Tensor& parameter : tied_) parameter.set_grad({});
  }

  detail::TiedRelay relay(exact_ ? tied_anywhere_ : std::vector<Tensor>(), stage_, group_, device_);
  std::vector<Tensor> outputs(microbatches);
  for (const PipelineAction& action : actions) {
    Tensor& output = outputs[action.microbatch];
    if (!action.backward) {
      output = pass_on([&](const Tensor& input) {
        relay.send_with_gradient_of(input);
        return forward(action.microbatch, input);
      });
      continue;
    }
    // Only the step's last backward averages the gradients over the data-parallel ranks.
    const detail::Scoped syncing(strategy.sync, strategy.sync && action == actions.back());
    std::vector<Tensor> roots{root_that_calls(strategy.join_backward)};
    // An early stage's output needs no gradient if all before it is frozen, or was not used.
    if (stage_.last || output.requires_grad()) roots.push_back(output);
    output = {};
    relay.backward(std::move(roots));
  }
}

void Pipeline::settle_gradients() const {
  if (placed_.empty()) return;
  sum_tied_gradients();
  *tied_are_summed_ = true;
  // Optimizers must keep the same entries on every rank. So a parameter of another stage, which is
  // an empty shard here, gets an empty gradient exactly when it has a gradient on its own stage.
  std::vector<bool> used_here;
  used_here.reserve(placed_.size());
  for (const Tensor& parameter : placed_)
    used_here.push_back(!sharding::is_elsewhere(parameter) && parameter.grad().defined());
  detail::UsageVote vote(group_, used_here);
  for (std::size_t i = 0; i < placed_.size(); ++i) {
    if (sharding::is_elsewhere(placed_[i]))
      placed_[i].set_grad(vote.used_anywhere(i) ? placed_[i].local() : Tensor());
  }
}

void Pipeline::sum_tied_gradients() const {
  const int other = group_.size() - 1 - group_.rank();
  for (const Tensor& parameter : tied_) {
    if (!parameter.requires_grad()) continue;
    if (!parameter.grad().defined()) parameter.set_grad(zeros_like(parameter.local()));
    const Tensor theirs = empty(parameter.grad().shape(),
                                {.dtype = parameter.grad().dtype(), .device = parameter.device()});
    Work sending = group_.send_async(parameter.grad(), other, "a tied gradient");
    group_.recv_async(theirs, other, "a tied gradient").wait();
    sending.wait();
    if (!exact_) parameter.grad().add_(theirs);
    if (exact_ && stage_.last) parameter.grad().copy_(theirs);
  }
}

Tensor Pipeline::evaluate(const std::function<Tensor(const Tensor&)>& forward) const {
  const NoGrad no_grad;
  Tensor result = pass_on(forward);
  if (!stage_.last) return recv(group_.size() - 1, group_, device_);
  for (int rank = 0; rank < group_.rank(); ++rank) send(result, rank, group_);
  return result;
}

}  // namespace shardgrad::dist
