#include "shardgrad/distributed/strategies/fsdp/fsdp.h"

#include <algorithm>
#include <deque>

#include "shardgrad/autograd/bracket.h"
#include "shardgrad/autograd/checkpoint.h"
#include "shardgrad/autograd/sharding.h"
#include "shardgrad/core/check.h"
#include "shardgrad/distributed/strategies/fsdp/flat_parameters.h"
#include "shardgrad/distributed/strategies/fsdp/partition.h"

// When each unit is gathered, released and reduced. A step takes a unit through these states, and
// each arrow is one hook of the Scheduler:
//
//            pre_forward           post_forward            pre_backward           post_backward
//   sharded ------------> forward -------------> sharded -------------> backward -------------->
//   sharded
//              gather                release     or kept     gather               release, reduce
//
// While one unit computes, the next is `prefetched`, so that its hook finds the weights waiting.
namespace shardgrad::detail {
namespace {

enum class UnitState : std::uint8_t {
  sharded,     // the rank has only its shard of the weights
  prefetched,  // the whole weights are here or on their way, and stay while the unit is expected
  forward,
  kept,  // still gathered after forward, for backward
  backward,
};

struct Unit {
  std::string name;
  std::vector<FlatParameters> buffers;
  UnitState state = UnitState::sharded;
  Unit* successor = nullptr;  // the unit that started next, in the last forward

  void for_buffers(void (FlatParameters::*action)()) {
    for (FlatParameters& buffer : buffers) (buffer.*action)();
  }
};

/// One run of a unit's forward or backward. They nest: the root's forward calls the blocks', and
/// under `checkpoint` a block's backward calls its forward again.
struct UnitRun {
  Unit* unit;
  UnitState interrupted;  // what the unit was doing before
  std::int64_t began;     // when the forward did, on the scheduler's clock
  std::optional<autograd::BackwardBracket> bracket;
};

class Scheduler : public std::enable_shared_from_this<Scheduler> {
 public:
  Scheduler(dist::ProcessGroup group, dist::FSDPOptions options, const nn::Module& model,
            std::function<void()> check_parameters)
      : group_(std::move(group)),
        options_(std::move(options)),
        settings_(model.call_settings()),
        check_parameters_(std::move(check_parameters)),
        groups_{group_} {
    if (options_.shard_size == 0 || options_.shard_size == group_.size()) return;
    groups_.shards = group_.split(group_.rank() / options_.shard_size);
    groups_.copies = group_.split(group_.rank() % options_.shard_size);
  }

  /// The first unit is the model's own.
  Unit& add_unit(const UnitPlan& plan) {
    Unit& unit = units_.emplace_back(
        Unit{units_.empty() ? "the root FSDP unit" : "FSDP unit " + plan.module->path()});
    for (const std::vector<Tensor>& parameters : plan.buffers)
      unit.buffers.emplace_back(unit.name, parameters, groups_, options_);
    return unit;
  }

  // The hooks.

  void pre_forward(Unit& unit) {
    if (!is_repeating_forward()) {
      if (is_root(unit)) begin_step();
      predict_forward_from(unit);
    }
    enter(unit, UnitState::forward, ++clock_);
    if (is_grad_enabled() && !is_recomputing()) running_.back().bracket.emplace();
  }

  void post_forward(Unit& unit, std::vector<Tensor>& outputs) {
    copy_views_of_weights(unit, outputs);
    const bool has_backward = add_backward_hooks(*innermost_run_of(unit), outputs);
    if (!is_repeating_forward()) predict_after_forward(unit, has_backward);
    // The root's backward starts right away, so releasing it would gain nothing.
    const bool keep = has_backward && (is_root(unit) || !options_.reshard_after_forward);
    leave(innermost_run_of(unit), keep);
  }

 private:
  using Running = std::vector<UnitRun>;

  void pre_backward(Unit& unit, std::int64_t began, bool accumulates) {
    enter(unit, UnitState::backward, began);
    if (accumulates) unit.for_buffers(&FlatParameters::open_gradients);
  }

  void post_backward(Unit& unit) {
    leave(innermost_run_of(unit), false);
    // Only ZeRO-1 has room for whole gradients to accumulate in.
    const bool defers =
        !settings_->sync && options_.sharding_strategy == dist::ShardingStrategy::zero1;
    if (!defers && unit.state != UnitState::backward) reduce(unit);
  }

  void end_backward(std::size_t outer_runs) {
    const std::vector<Tensor> used =
        reducing_ != nullptr ? settle_gradients() : std::vector<Tensor>();
    release_all_but(outer_runs);
    std::for_each(used.rbegin(), used.rend(), sharding::run_gradient_hooks);
  }

  void abandon_backward(std::size_t outer_runs) {
    reducing_ = nullptr;
    release_all_but(outer_runs);
    for (Unit& unit : units_) unit.for_buffers(&FlatParameters::abandon_gradients);
  }

  // Changing state.

  /// Makes a unit's weights ready, with those of the expected units on their way.
  void enter(Unit& unit, UnitState state, std::int64_t began) {
    running_.push_back({&unit, std::exchange(unit.state, state), began});
    release_unexpected();
    unit.for_buffers(&FlatParameters::start_gather);
    for (Unit* next : expected_) {
      if (next->state == UnitState::sharded) next->state = UnitState::prefetched;
      if (next->state == UnitState::prefetched) next->for_buffers(&FlatParameters::start_gather);
    }
    unit.for_buffers(&FlatParameters::finish_gather);
  }

  /// Ends a run, and any inside it that an exception has cut short.
  void leave(Running::iterator run, bool keep) {
    Unit& unit = *run->unit;
    unwind_to(run - running_.begin());
    if (keep && unit.state == UnitState::prefetched) unit.state = UnitState::kept;
    release_unexpected();
  }

  /// A unit goes back to what its run interrupted. If that is nothing, its weights are spare.
  void unwind_to(std::size_t runs) {
    for (; running_.size() > runs; running_.pop_back()) {
      const auto& [unit, interrupted, began, bracket] = running_.back();
      const bool was_awaited = interrupted == UnitState::kept && unit->state == UnitState::backward;
      unit->state =
          interrupted == UnitState::sharded || was_awaited ? UnitState::prefetched : interrupted;
    }
  }

  void release_unexpected() {
    for (Unit& unit : units_) {
      if (unit.state != UnitState::prefetched || std::ranges::count(expected_, &unit) > 0) continue;
      unit.state = UnitState::sharded;
      unit.for_buffers(&FlatParameters::release_weights);
    }
  }

  /// Forgets the units that were kept or expected, and the runs after the first `outer_runs`.
  void forget_all_but(std::size_t outer_runs) {
    unwind_to(outer_runs);
    for (Unit& unit : units_) {
      if (unit.state == UnitState::kept) unit.state = UnitState::prefetched;
    }
    last_started_ = nullptr;
    expected_.clear();
    last_finished_.clear();
  }

  void release_all_but(std::size_t outer_runs) {
    forget_all_but(outer_runs);
    release_unexpected();
  }

  /// The last forward may have thrown, or have had no backward.
  void begin_step() { forget_all_but(0); }

  // From forward to backward.

  /// An output must outlive the release of the weights.
  static void copy_views_of_weights(const Unit& unit, std::vector<Tensor>& outputs) {
    for (Tensor& output : outputs) {
      for (const FlatParameters& buffer : unit.buffers) {
        if (buffer.is_part_of_weights(output)) output = output.clone();
      }
    }
  }

  /// Returns false if no output needs a gradient.
  bool add_backward_hooks(const UnitRun& run, std::vector<Tensor>& outputs) {
    if (!run.bracket) return false;
    check(!outputs.empty(),
          "{} returns no tensor that its hooks can see; give the result a tensors() method",
          run.unit->name);
    const auto before =
        [self = shared_from_this(), unit = run.unit, began = run.began, ended = clock_,
         next = is_repeating_forward() ? expected_ : last_finished_](bool accumulates) {
          self->follow_backward_to(ended);
          self->expected_ = next;
          self->pre_backward(*unit, began, accumulates);
        };
    const auto after = [self = shared_from_this(), unit = run.unit] { self->post_backward(*unit); };
    return run.bracket->close(outputs, before, after);
  }

  /// Backward has come to what forward computed at this `time`.
  void follow_backward_to(std::int64_t time) {
    if (!pass_.armed()) {
      check_parameters_();
      pass_.arm(
          [self = shared_from_this(), outer = running_.size()] { self->end_backward(outer); },
          [self = shared_from_this(), outer = running_.size()] { self->abandon_backward(outer); });
    }
    // `autograd::grad` runs no post_backward, but it has finished with the units that began later.
    while (!running_.empty() && running_.back().unit->state == UnitState::backward &&
           running_.back().began > time)
      unwind_to(running_.size() - 1);
  }

  // Prefetching. Forward is expected to repeat its last order, and backward to reverse it.

  void predict_forward_from(Unit& unit) {
    if (last_started_ != nullptr) last_started_->successor = &unit;
    last_started_ = &unit;
    expected_.clear();
    for (Unit* next = unit.successor; next != nullptr && std::ssize(expected_) < options_.prefetch;
         next = next->successor)
      expected_.push_back(next);
  }

  void predict_after_forward(Unit& unit, bool has_backward) {
    if (has_backward) {
      last_finished_.insert(last_finished_.begin(), &unit);
      last_finished_.resize(std::min<std::size_t>(last_finished_.size(), options_.prefetch));
    }
    if (!is_root(unit)) return;
    if (last_started_ != nullptr) last_started_->successor = nullptr;
    expected_.clear();
  }

  // Reducing.

  void reduce(Unit& unit) {
    // One reduction runs behind the computation; more would only hold more whole gradients.
    finish_reduction();
    unit.for_buffers(&FlatParameters::start_reduce);
    reducing_ = &unit;
  }

  void finish_reduction() {
    if (reducing_ == nullptr) return;
    reducing_->for_buffers(&FlatParameters::finish_reduce);
    if (settings_->sync) reducing_->for_buffers(&FlatParameters::start_sync);
  }

  /// Finishes every reduction, and returns the parameters that backward reached on any rank.
  std::vector<Tensor> settle_gradients() {
    std::vector<bool> reached;
    for (Unit& unit : units_) {
      if (std::ranges::any_of(unit.buffers, &FlatParameters::has_unreduced_gradients))
        reduce(unit);  // only earlier microbatches reached it
      for (const FlatParameters& buffer : unit.buffers) buffer.report_usage(reached);
    }
    UsageVote vote(group_, std::move(reached));
    finish_reduction();
    reducing_ = nullptr;

    std::vector<Tensor> used;
    std::size_t first = 0;
    for (Unit& unit : units_) {
      for (FlatParameters& buffer : unit.buffers) {
        if (settings_->sync) buffer.start_sync();
        buffer.finish_sync();
        first = buffer.settle_usage(vote, first, used);
        if (settings_->sync) buffer.expect_update();
      }
    }
    return used;
  }

  bool is_root(const Unit& unit) const { return &unit == &units_.front(); }
  /// Under `checkpoint`, or in a user's op that recomputes during backward.
  bool is_repeating_forward() const { return pass_.armed() || is_recomputing(); }

  Running::iterator innermost_run_of(const Unit& unit) {
    const auto run = std::ranges::find(running_.rbegin(), running_.rend(), &unit, &UnitRun::unit);
    check(run != running_.rend(), "FSDP: the model was called again while {} was running",
          unit.name);
    return std::prev(run.base());
  }

  dist::ProcessGroup group_;
  dist::FSDPOptions options_;
  std::shared_ptr<const nn::CallSettings> settings_;
  std::function<void()> check_parameters_;
  ShardingGroups groups_;
  std::deque<Unit> units_;

  Running running_;         // the innermost is last
  std::int64_t clock_ = 0;  // counts the forwards of units
  OncePerBackward pass_;
  Unit* reducing_ = nullptr;

  std::vector<Unit*> expected_;
  Unit* last_started_ = nullptr;
  std::vector<Unit*> last_finished_;  // the latest first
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
                 const dist::FSDPOptions& options) {
  check_options(options, group.size());
  check(!model->call_settings()->replicate, "FSDP: the model is already wrapped in DataParallel");
  const auto scheduler = std::make_shared<Scheduler>(group, options, *model,
                                                     prepare_for_averaging("FSDP", model, group));
  use_precision(*model, options.mixed_precision);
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
