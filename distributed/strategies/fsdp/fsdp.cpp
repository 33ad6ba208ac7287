#include "shardgrad/distributed/strategies/fsdp/fsdp.h"

#include <algorithm>
#include <deque>

#include "shardgrad/autograd/op.h"
#include "shardgrad/autograd/ops/creation.h"
#include "shardgrad/autograd/ops/support.h"
#include "shardgrad/distributed/strategies/fsdp/flat_parameters.h"
#include "shardgrad/distributed/strategies/fsdp/partition.h"

namespace shardgrad::detail {
namespace {

/// Decides when each unit is gathered, released and reduced.
///
/// Forward hooks bracket a unit's forward. They also put a marker op into the graph on each side of
/// it. Backward runs ops in reverse order, so the later marker runs before all of the unit's
/// backward and the earlier one after it, whichever parameters and inputs need gradients.
class Scheduler : public std::enable_shared_from_this<Scheduler> {
 public:
  struct Unit {
    FlatParameters flat;
    std::vector<Tensor> entry_markers;  // one for each forward that is running
    int backwards_running = 0;
    bool kept_for_backward = false;
    Unit* successor = nullptr;  // the unit that started next, the last time

    bool in_use() const {
      return !entry_markers.empty() || backwards_running > 0 || kept_for_backward;
    }
  };

  Scheduler(dist::ProcessGroup group, dist::FSDPOptions options,
            std::shared_ptr<const StrategyControls> controls)
      : group_(std::move(group)),
        options_(std::move(options)),
        controls_(std::move(controls)),
        groups_{Communicator::of(group_)} {
    if (options_.shard_size == 0 || options_.shard_size == group_.size()) return;
    groups_.shards = Communicator::of(group_.split(group_.rank() / options_.shard_size));
    groups_.copies = Communicator::of(group_.split(group_.rank() % options_.shard_size));
  }

  /// The first unit is the model's own.
  Unit& add_unit(const UnitPlan& plan) {
    const std::string path = plan.tied ? plan.parameters[0].first : plan.module->path();
    return units_.emplace_back(Unit{{units_.empty() ? "the root FSDP unit" : "FSDP unit " + path,
                                     plan.parameters, groups_, options_}});
  }

  void before_forward(Unit& unit) {
    const bool recomputing = pass_.armed();
    if (!recomputing) {
      if (is_root(unit)) start_afresh();
      if (last_started_ != nullptr) last_started_->successor = &unit;
      last_started_ = &unit;
      upcoming_.clear();
      for (Unit* next = unit.successor;
           next != nullptr && std::ssize(upcoming_) < options_.prefetch; next = next->successor) {
        upcoming_.push_back(next);
      }
    }
    unit.entry_markers.push_back(is_grad_enabled() && !recomputing ? entry_marker(unit) : Tensor());
    use(unit);
  }

  void after_forward(Unit& unit, std::vector<Tensor>& outputs) {
    for (Tensor& output : outputs) {
      if (unit.flat.is_part_of_weights(output)) output = output.clone();
    }
    const Tensor entry = std::move(unit.entry_markers.back());
    unit.entry_markers.pop_back();
    if (entry.defined()) {
      check(!outputs.empty(),
            "{} returns no tensor that its hooks can see; give the result a tensors() method",
            unit.flat.name());
      if (add_exit_marker(unit, entry, outputs)) {
        // The root's backward starts right away, so releasing it would gain nothing.
        unit.kept_for_backward = is_root(unit) || !options_.reshard_after_forward;
        finished_.insert(finished_.begin(), &unit);
        finished_.resize(std::min<std::size_t>(finished_.size(), options_.prefetch));
      }
    }
    if (is_root(unit) && !pass_.armed()) {
      last_started_->successor = nullptr;
      upcoming_.clear();
    }
    release_idle();
  }

 private:
  bool is_root(const Unit& unit) const { return &unit == &units_.front(); }

  Tensor entry_marker(Unit& unit) {
    const Tensor anchor = empty({0}, {.requires_grad = true});
    autograd::Op op("fsdp_reduce", {anchor});
    // The exit marker keeps the scheduler alive. This one must not: the scheduler holds it.
    return op.finish(anchor, [this, &unit](autograd::Backward& /*back*/) { after_backward(unit); });
  }

  /// Returns whether any output needs a gradient.
  bool add_exit_marker(Unit& unit, const Tensor& entry, std::vector<Tensor>& outputs) {
    std::vector<Tensor> passed;
    std::ranges::copy_if(outputs, std::back_inserter(passed), &Tensor::requires_grad);
    if (passed.empty()) return false;
    const std::size_t count = passed.size();
    std::vector<Tensor> inputs = passed;
    inputs.push_back(entry.to(passed[0].device()));

    autograd::Op op("fsdp_gather", inputs);
    passed = op.finish(std::move(passed),
                       [self = shared_from_this(), &unit, count, device = inputs.back().device(),
                        earlier = finished_](autograd::Backward& back) {
                         // `autograd::grad` skips the entry marker, and then nothing is reduced.
                         self->before_backward(unit, earlier, back.needs_grad(count));
                         for (std::size_t i = 0; i < count; ++i) {
                           if (back.has_grad(i)) back.add_grad(i, back.grad(i));
                         }
                         back.add_grad(count, empty({0}, {.device = device}));
                       });
    auto replacement = passed.begin();
    for (Tensor& output : outputs) {
      if (!output.requires_grad()) continue;
      // The marker's result replaces the output for good, so it is a view only if that was one.
      const bool was_view = impl_of(output).base != nullptr;
      output = was_view ? *replacement++ : as_result(*replacement++);
    }
    return true;
  }

  void before_backward(Unit& unit, std::vector<Unit*> upcoming, bool with_gradients) {
    if (!pass_.armed()) {
      forget_abandoned_backward();
      pass_.arm([self = shared_from_this()] { self->end_backward(); });
      backward_unfinished_ = true;
    }
    ++unit.backwards_running;
    upcoming_ = std::move(upcoming);
    use(unit);
    if (with_gradients) unit.flat.open_gradients();
  }

  void after_backward(Unit& unit) {
    if (--unit.backwards_running > 0) return;
    unit.kept_for_backward = false;
    release_idle();
    if (!defers_reduction()) reduce(unit);
  }

  /// Only ZeRO-1 has room for whole gradients to accumulate in.
  bool defers_reduction() const {
    return !controls_->sync && options_.sharding_strategy == dist::ShardingStrategy::zero1;
  }

  void reduce(Unit& unit) {
    // One reduction runs behind the computation; more would only hold more whole gradients.
    finish_reduction();
    unit.flat.start_reduce();
    reducing_ = &unit;
  }

  void finish_reduction() {
    if (reducing_ == nullptr) return;
    reducing_->flat.finish_reduce();
    if (controls_->sync) reducing_->flat.start_sync();
  }

  void end_backward() {
    if (reducing_ != nullptr) {
      for (Unit& unit : units_) {  // those that only earlier microbatches reached
        if (unit.flat.has_unreduced_gradients()) reduce(unit);
      }
      std::vector<bool> used;
      for (const Unit& unit : units_) unit.flat.report_usage(used);
      UsageVote vote(group_, std::move(used));
      finish_reduction();
      reducing_ = nullptr;
      for (Unit& unit : units_) {
        if (controls_->sync) unit.flat.start_sync();
        unit.flat.finish_sync();
      }
      std::size_t first = 0;
      for (Unit& unit : units_) first = unit.flat.settle_usage(vote, first);
    }
    backward_unfinished_ = false;
    start_afresh();
    release_idle();
  }

  /// Also clears what a forward or a backward that threw left behind.
  void start_afresh() {
    forget_abandoned_backward();
    for (Unit& unit : units_) {
      unit.entry_markers.clear();
      unit.backwards_running = 0;
      unit.kept_for_backward = false;
    }
    last_started_ = nullptr;
    upcoming_.clear();
    finished_.clear();
  }

  void forget_abandoned_backward() {
    if (!std::exchange(backward_unfinished_, false)) return;
    reducing_ = nullptr;
    for (Unit& unit : units_) {
      unit.flat.discard_gradients();
      unit.backwards_running = 0;
    }
  }

  /// Makes a unit's weights ready, with the upcoming ones on their way.
  void use(Unit& unit) {
    release_idle();
    unit.flat.start_gather();
    for (Unit* next : upcoming_) next->flat.start_gather();
    unit.flat.finish_gather();
  }

  void release_idle() {
    for (Unit& unit : units_) {
      if (!unit.in_use() && std::ranges::count(upcoming_, &unit) == 0) unit.flat.release_weights();
    }
  }

  dist::ProcessGroup group_;
  dist::FSDPOptions options_;
  std::shared_ptr<const StrategyControls> controls_;
  ShardingGroups groups_;
  std::deque<Unit> units_;

  std::vector<Unit*> upcoming_;  // expected next, and so prefetched
  std::vector<Unit*> finished_;  // the latest to finish their forward, and so the next in backward
  Unit* last_started_ = nullptr;
  Unit* reducing_ = nullptr;
  OncePerBackward pass_;
  bool backward_unfinished_ = false;
};

}  // namespace

void attach_fsdp(nn::Module& model, const dist::ProcessGroup& group,
                 const dist::FSDPOptions& options,
                 const std::shared_ptr<StrategyControls>& controls) {
  const auto& [param_dtype, reduce_dtype, buffer_dtype] = options.mixed_precision;
  for (const std::optional<DType>& dtype : {param_dtype, reduce_dtype, buffer_dtype}) {
    check(is_floating_point(dtype.value_or(float32)),
          "FSDP: mixed precision needs floating-point dtypes, got {}", dtype.value_or(float32));
  }
  check(options.prefetch >= 0, "FSDP: prefetch cannot be negative, got {}", options.prefetch);
  check(
      options.shard_size == 0 || (options.shard_size > 0 && group.size() % options.shard_size == 0),
      "FSDP: a shard size of {} does not divide the {} ranks", options.shard_size, group.size());
  make_replicas_equal("FSDP", model, group);
  if (param_dtype && element_size(*param_dtype) == 2) controls->autocast = param_dtype;
  for (const auto& [name, buffer] : held_here(model.named_buffers())) {
    if (buffer_dtype && is_floating_point(buffer.dtype()))
      convert_in_place(buffer, *buffer_dtype, buffer.device());
  }

  const auto scheduler = std::make_shared<Scheduler>(group, options, controls);
  for (const UnitPlan& plan : partition_into_units(model, options.auto_wrap_policy)) {
    Scheduler::Unit& unit = scheduler->add_unit(plan);
    plan.module->register_forward_pre_hook(
        [scheduler, &unit](const std::vector<Tensor>& /*inputs*/) {
          scheduler->before_forward(unit);
        });
    plan.module->register_forward_hook([scheduler, &unit](std::vector<Tensor>& outputs) {
      scheduler->after_forward(unit, outputs);
    });
  }
}

}  // namespace shardgrad::detail
