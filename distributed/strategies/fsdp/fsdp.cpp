#include "shardgrad/distributed/strategies/fsdp/fsdp.h"

#include <algorithm>
#include <deque>

#include "shardgrad/autograd/bracket.h"
#include "shardgrad/autograd/checkpoint.h"
#include "shardgrad/autograd/sharding.h"
#include "shardgrad/core/check.h"
#include "shardgrad/distributed/strategies/fsdp/forecast.h"
#include "shardgrad/distributed/strategies/fsdp/partition.h"
#include "shardgrad/distributed/strategies/fsdp/reductions.h"

// FSDP's schedule: when each unit is gathered, released and reduced. Start at the `Scheduler`'s
// four hooks, each of which is one transition between the states of unit.h:
//
//   hook            from                        to               on the way
//   pre_forward     sharded, prefetched         forward          gather
//   post_forward    forward                     sharded, kept    release, unless kept
//   pre_backward    sharded, prefetched, kept   backward         gather
//   post_backward   backward                    sharded          release, and reduce-scatter
//
// While one unit computes, the next is prefetched, so that its hook finds the weights waiting.
// partition.h chooses the units, forecast.h guesses which is next, and flat_parameters.h holds the
// memory and calls the collectives.
namespace shardgrad::detail {
namespace {

/// One run of a unit's forward or backward. Runs nest: the root's forward calls the blocks', and
/// under `checkpoint` a block's backward calls its forward again.
struct UnitRun {
  Unit* unit;
  UnitState afterwards;  // the unit's state once this run ends
  std::int64_t began;    // when its forward began, on the scheduler's clock
  std::optional<autograd::BackwardBracket> bracket;
};

class Scheduler : public std::enable_shared_from_this<Scheduler> {
 public:
  Scheduler(const dist::ProcessGroup& group, dist::FSDPOptions options, const nn::Module& model,
            std::shared_ptr<OrderedSum> ordered, std::function<void()> check_parameters)
      : options_(std::move(options)),
        settings_(model.call_settings()),
        check_parameters_(std::move(check_parameters)),
        groups_{.shards = group, .ordered = std::move(ordered)},
        forecast_(options_.prefetch),
        reductions_(group, settings_) {
    if (options_.shard_size == 0 || options_.shard_size == group.size()) return;
    groups_.shards = group.split(group.rank() / options_.shard_size);
    groups_.copies = group.split(group.rank() % options_.shard_size);
  }

  /// The first unit to be added is the root, which is the model itself.
  Unit& add_unit(const UnitPlan& plan) {
    Unit& unit = units_.emplace_back(
        Unit{units_.empty() ? "the root FSDP unit" : "FSDP unit " + plan.module->path()});
    for (const std::vector<Tensor>& parameters : plan.buffers)
      unit.buffers.emplace_back(unit.name, parameters, groups_, options_);
    return unit;
  }

  // The four hooks.

  void pre_forward(Unit& unit) {
    if (!is_repeating_forward()) {
      if (is_root(unit)) restart(0);  // the last forward may have thrown, or have had no backward
      forecast_.forward_began(unit);
    }
    enter(unit, UnitState::forward, ++clock_);
    if (is_grad_enabled() && !is_recomputing()) running_.back().bracket.emplace();
  }

  void post_forward(Unit& unit, std::vector<Tensor>& outputs) {
    copy_views_of_weights(unit, outputs);
    UnitRun& run = innermost_run_of(unit);
    const bool has_backward = add_backward_hooks(run, outputs);
    if (!is_repeating_forward()) {
      if (has_backward) forecast_.forward_needs_backward(unit);
      if (is_root(unit)) forecast_.model_forward_ended();
    }
    // The root's backward starts right away, so releasing it would gain nothing.
    const bool keep = has_backward && (is_root(unit) || !options_.reshard_after_forward);
    if (keep && run.afterwards == UnitState::prefetched) run.afterwards = UnitState::kept;
    leave(run);
  }

  void pre_backward(Unit& unit, std::int64_t began, bool accumulates) {
    // The unit was kept only for this backward, so `post_backward` may release it.
    if (unit.state == UnitState::kept) unit.state = UnitState::prefetched;
    enter(unit, UnitState::backward, began);
    if (accumulates) unit.for_buffers(&FlatParameters::open_gradients);
  }

  void post_backward(Unit& unit) {
    leave(innermost_run_of(unit));
    // Under `no_sync` only ZeRO-1 can put off the reduction, since only it keeps whole gradients.
    const bool defers =
        !settings_->sync && options_.sharding_strategy == dist::ShardingStrategy::zero1;
    // In an exact run, a microbatch's gradient must be one term of the sum. So a unit that the
    // forward called several times is reduced only after the backward of all those calls.
    if (groups_.ordered && std::ranges::any_of(unit.buffers, &FlatParameters::awaits_gradients))
      return;
    if (!defers && unit.state != UnitState::backward) reductions_.start(unit);
  }

  /// A pipeline calls it at the start of each backward. The last microbatch must finish the
  /// reductions that earlier ones put off, even if it runs no unit's backward.
  void join_pass() {
    if (!settings_->sync) return;
    if (!pass_.armed()) begin_backward();
    reductions_.insist();
  }

 private:
  // Changing state.

  /// Begins a run: gathers the unit's weights and waits for them, and starts gathering those of the
  /// units that are expected next.
  void enter(Unit& unit, UnitState state, std::int64_t began) {
    const UnitState before = std::exchange(unit.state, state);
    running_.push_back(
        {&unit, before == UnitState::sharded ? UnitState::prefetched : before, began});
    release_unexpected();
    unit.for_buffers(&FlatParameters::start_gather);
    for (Unit* next : forecast_.expected()) {
      if (next->state == UnitState::sharded) next->state = UnitState::prefetched;
      if (next->state == UnitState::prefetched) next->for_buffers(&FlatParameters::start_gather);
    }
    unit.for_buffers(&FlatParameters::finish_gather);
  }

  /// Ends a run, and any inside it that an exception has cut short. Its unit becomes sharded,
  /// unless it is kept, is expected again, or has an outer run.
  void leave(const UnitRun& run) {
    unwind_to(&run - running_.data());
    release_unexpected();
  }

  void unwind_to(std::size_t runs) {
    for (; running_.size() > runs; running_.pop_back())
      running_.back().unit->state = running_.back().afterwards;
  }

  /// Frees the weights of each prefetched unit that is not expected next. A unit whose run has just
  /// ended counts as prefetched, so this frees its weights too.
  void release_unexpected() {
    for (Unit& unit : units_) {
      if (unit.state != UnitState::prefetched ||
          std::ranges::count(forecast_.expected(), &unit) > 0)
        continue;
      unit.state = UnitState::sharded;
      unit.for_buffers(&FlatParameters::release_weights);
    }
  }

  /// Ends all runs but the first `outer_runs`, and leaves no unit kept or expected.
  void restart(std::size_t outer_runs) {
    unwind_to(outer_runs);
    for (Unit& unit : units_) {
      if (unit.state == UnitState::kept) unit.state = UnitState::prefetched;
    }
    forecast_.restart();
  }

  // From forward to backward.

  /// Copies each output that is a view of the weights, since their memory is about to be freed.
  static void copy_views_of_weights(const Unit& unit, std::vector<Tensor>& outputs) {
    for (Tensor& output : outputs) {
      for (const FlatParameters& buffer : unit.buffers) {
        if (buffer.is_part_of_weights(output)) output = output.clone();
      }
    }
  }

  /// Makes the graph call `pre_backward` and `post_backward`. False if no output needs a gradient.
  bool add_backward_hooks(const UnitRun& run, std::vector<Tensor>& outputs) {
    if (!run.bracket) return false;
    check(!outputs.empty(),
          "{} returns no tensor that its hooks can see; give the result a tensors() method",
          run.unit->name);
    const std::shared_ptr<Scheduler> self = shared_from_this();
    const std::vector<Unit*> next =
        is_repeating_forward() ? forecast_.expected() : forecast_.last_finished();
    const auto before = [self, next, unit = run.unit, began = run.began,
                         ended = clock_](bool accumulates) {
      if (!self->pass_.armed()) self->begin_backward();
      self->unwind_backwards_after(ended);
      self->forecast_.expect(next);
      self->pre_backward(*unit, began, accumulates);
    };
    return run.bracket->close(outputs, before,
                              [self, unit = run.unit] { self->post_backward(*unit); });
  }

  /// Arranges what happens when this backward pass ends or throws. Both leave the units sharded.
  void begin_backward() {
    check_parameters_();
    const auto at_end = [self = shared_from_this(), outer_runs = running_.size()] {
      self->restart(outer_runs);
      self->release_unexpected();
      const std::vector<Tensor> used = self->reductions_.finish(self->units_);
      // Before an exact run's last backward, the partial sum depends on the number of ranks, so the
      // user's gradient hooks must not see it.
      if (self->groups_.ordered && !self->settings_->sync) return;
      std::for_each(used.rbegin(), used.rend(), sharding::run_gradient_hooks);
    };
    const auto if_it_throws = [self = shared_from_this(), outer_runs = running_.size()] {
      self->restart(outer_runs);
      self->release_unexpected();
      self->reductions_.abandon(self->units_);
    };
    pass_.arm(at_end, if_it_throws);
  }

  /// Ends the backward runs of the units whose forward began after `time`. `autograd::grad` calls
  /// no `post_backward` to end them. But it visits ops in reverse order, so when it reaches an op
  /// of that time, it has finished with those units.
  void unwind_backwards_after(std::int64_t time) {
    while (!running_.empty() && running_.back().unit->state == UnitState::backward &&
           running_.back().began > time)
      unwind_to(running_.size() - 1);
  }

  bool is_root(const Unit& unit) const { return &unit == &units_.front(); }
  /// Whether this forward is a recomputation: under `checkpoint`, or by a user's op during
  /// backward.
  bool is_repeating_forward() const { return pass_.armed() || is_recomputing(); }

  UnitRun& innermost_run_of(const Unit& unit) {
    const auto run = std::ranges::find(running_.rbegin(), running_.rend(), &unit, &UnitRun::unit);
    check(run != running_.rend(), "FSDP: the model was called again while {} was running",
          unit.name);
    return *run;
  }

  dist::FSDPOptions options_;
  std::shared_ptr<const nn::CallSettings> settings_;
  std::function<void()> check_parameters_;
  ShardingGroups groups_;
  std::deque<Unit> units_;
  UnitForecast forecast_;
  UnitReductions reductions_;

  std::vector<UnitRun> running_;  // the innermost is last
  std::int64_t clock_ = 0;        // counts the forwards of units
  OncePerBackward pass_;
};

void check_options(const dist::FSDPOptions& options, int ranks) {
  const auto& [param_dtype, reduce_dtype, buffer_dtype] = options.mixed_precision;
  for (const std::optional<DType>& dtype : {param_dtype, reduce_dtype, buffer_dtype}) {
    check(is_floating_point(dtype.value_or(float32)),
          "FSDP: mixed precision needs floating-point dtypes, got {}", dtype.value_or(float32));
  }
  check(options.prefetch >= 0, "FSDP: prefetch cannot be negative, got {}", options.prefetch);
  check(options.shard_size == 0 || (options.shard_size > 0 && ranks % options.shard_size == 0),
        "FSDP: a shard size of {} does not divide the {} ranks", options.shard_size, ranks);
}

void use_precision(const nn::Module& model, const dist::MixedPrecision& precision) {
  if (precision.param_dtype && element_size(*precision.param_dtype) == 2)
    model.call_settings()->autocast = precision.param_dtype;
  for (const auto& [name, buffer] : held_here(model.named_buffers())) {
    if (precision.buffer_dtype && is_floating_point(buffer.dtype()))
      sharding::convert(buffer, *precision.buffer_dtype, buffer.device());
  }
}

}  // namespace

void attach_fsdp(const std::shared_ptr<nn::Module>& model, const dist::ProcessGroup& group,
                 const dist::FSDPOptions& options, std::shared_ptr<OrderedSum> ordered) {
  check_options(options, group.size());
  check(!model->call_settings()->replicate, "FSDP: the model is already wrapped in DataParallel");
  const auto scheduler = std::make_shared<Scheduler>(group, options, *model, std::move(ordered),
                                                     prepare_for_averaging("FSDP", model, group));
  use_precision(*model, options.mixed_precision);
  model->call_settings()->join_backward = [weak = std::weak_ptr(scheduler)] {
    weak.lock()->join_pass();
  };
  for (const UnitPlan& plan : partition_into_units(*model, options.auto_wrap_policy)) {
    Unit& unit = scheduler->add_unit(plan);
    plan.module->register_forward_pre_hook(
        [scheduler, &unit](const std::vector<Tensor>& /*inputs*/) {
          scheduler->pre_forward(unit);
        });
    plan.module->register_forward_hook([scheduler, &unit](std::vector<Tensor>& outputs) {
      scheduler->post_forward(unit, outputs);
    });
  }
}

}  // namespace shardgrad::detail
