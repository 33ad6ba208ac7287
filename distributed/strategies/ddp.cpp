#include "shardgrad/distributed/strategies/ddp.h"

#include <algorithm>

#include "shardgrad/autograd/ops/creation.h"
#include "shardgrad/autograd/sharding.h"
#include "shardgrad/autograd/tensor_impl.h"
#include "shardgrad/core/check.h"
#include "shardgrad/distributed/strategies/ordered_sum.h"
#include "shardgrad/distributed/strategies/replicas.h"
#include "shardgrad/kernels/same_bits.h"

// DDP. `attach_ddp`, at the end, has backward call the `Reducer` for each parameter. To follow one
// backward pass, read `on_gradient`, which counts a finished gradient towards its bucket; then
// `launch_next`, which starts a full bucket's all-reduce; then `end_pass`, which waits for them
// all. The branches on `ordered_` serve exact runs only, and can be skipped at first.
namespace shardgrad::detail {
namespace {

/// Starts an all-reduce of the bucket in `dtype`, and returns the function that waits for it.
std::function<void()> average_in(DType dtype, const Tensor& bucket, const dist::ProcessGroup& group,
                                 const std::string& label) {
  const Tensor travelling = bucket.to(dtype);
  return [=, work = group.all_reduce_async(travelling, dist::ReduceOp::avg, label)]() mutable {
    work.wait();
    if (!travelling.is_same(bucket)) bucket.copy_(travelling);
  };
}

/// Averages a model's gradients. Backward writes them straight into flat buckets. As soon as a
/// bucket and those before it are full, its all-reduce starts, and runs while backward goes on.
/// Buckets start in a fixed order, because all ranks must call their collectives in the same order.
///
/// In an exact run, every backward adds its buckets to an ordered sum instead, and the step's last
/// backward gathers that sum back into the buckets.
class Reducer {
 public:
  Reducer(const nn::Module& model, dist::ProcessGroup group, dist::DDPOptions options,
          std::shared_ptr<OrderedSum> ordered, std::function<void()> check_parameters)
      : group_(std::move(group)),
        options_(std::move(options)),
        ordered_(std::move(ordered)),
        settings_(model.call_settings()),
        check_parameters_(std::move(check_parameters)) {
    for (auto& [name, tensor] : held_here(model.named_parameters()))
      parameters_.push_back({std::move(name), std::move(tensor)});
    build_buckets();
  }

  /// Backward calls it just before it writes or adds to a parameter's gradient.
  void before_write(std::size_t index) {
    Parameter& parameter = parameters_[index];
    parameter.written = true;
    if (!parameter.counted) return;
    if (ordered_) OrderedSum::refuse_inner_backward();
    // The gradient was finished once already, so a nested backward is adding to it, and its
    // bucket's all-reduce may be running. Wait for that, and average all buckets again at the end.
    // The part that was averaged before is equal on all ranks, so a second average leaves it as it
    // is.
    wait_for_buckets();
    needs_second_round_ = true;
  }

  /// Begins a pass, unless one is running. Returns false under `no_sync`, where nothing is reduced.
  bool join_pass() {
    const bool reduces = settings_->sync || ordered_;
    if (reduces && !pass_.armed()) begin_pass();
    return reduces;
  }

  /// Backward calls it when a parameter's gradient is finished.
  void on_gradient(std::size_t index) {
    Parameter& parameter = parameters_[index];
    if (!join_pass()) return sharding::run_gradient_hooks(parameter.tensor);
    if (!parameter.slot.defined()) return;  // the parameter was frozen after the forward
    if (!std::exchange(parameter.counted, true)) --buckets_[parameter.bucket].missing;
    while (launched_ < buckets_.size() && buckets_[launched_].missing == 0) launch_next();
  }

 private:
  struct Parameter {
    std::string name;
    Tensor tensor;
    Tensor slot;  // its gradient's place in a bucket; undefined while it is frozen
    std::size_t bucket = 0;
    bool written = false;  // backward has written its gradient since the last average
    bool counted = false;  // this pass has counted its gradient towards its bucket
    bool used = false;     // this rank has a term in the average or sum that is under way
  };
  struct Bucket {
    std::vector<Parameter*> members;
    std::int64_t elements = 0;
    Tensor flat;
    Tensor own_total;         // this rank's part of an ordered sum
    std::size_t missing = 0;  // the members whose gradients this pass has yet to finish
    /// Waits for the bucket's collective, and is empty if none is running. In an exact run it may
    /// start a second collective, and set `finish` again.
    std::function<void()> finish;

    void take_next_step() { std::exchange(finish, nullptr)(); }
  };

  /// Fills the buckets from the last parameter to the first, which is roughly the order in which
  /// backward finishes their gradients.
  void build_buckets() {
    buckets_.clear();
    for (auto parameter = parameters_.rbegin(); parameter != parameters_.rend(); ++parameter) {
      parameter->slot = {};
      if (!parameter->tensor.requires_grad()) {
        parameter->tensor.set_grad_destination({});
        continue;
      }
      if (buckets_.empty() || !fits(parameter->tensor, buckets_.back())) buckets_.emplace_back();
      parameter->bucket = buckets_.size() - 1;
      buckets_.back().members.push_back(&*parameter);
      buckets_.back().elements += round_up(parameter->tensor.numel(), flat_alignment);
    }
    for (Bucket& bucket : buckets_) {
      const Tensor& first = bucket.members[0]->tensor;
      const auto buffer = [&](std::int64_t elements) {
        Tensor made = zeros({elements}, {.dtype = first.dtype(), .device = first.device()});
        sharding::count_as(made, MemoryKind::gradients);
        return made;
      };
      bucket.flat = buffer(round_up(bucket.elements, ordered_ ? group_.size() : 1));
      if (ordered_) bucket.own_total = buffer(bucket.flat.numel() / group_.size());
      std::int64_t offset = 0;
      for (Parameter* member : bucket.members) {
        member->slot = bucket.flat.slice(0, offset, offset + member->tensor.numel())
                           .view(member->tensor.shape());
        member->tensor.set_grad_destination(member->slot);
        offset += round_up(member->tensor.numel(), flat_alignment);
      }
    }
  }

  bool fits(const Tensor& tensor, const Bucket& bucket) const {
    const Tensor& first = bucket.members[0]->tensor;
    const auto bytes =
        static_cast<double>((bucket.elements + tensor.numel()) * element_size(tensor.dtype()));
    return tensor.dtype() == first.dtype() && tensor.device() == first.device() &&
           bytes <= options_.bucket_cap_mb * 0x1p20;
  }

  void begin_pass() {
    check_parameters_();
    const auto frozen_or_thawed = [](const Parameter& p) {
      return p.tensor.requires_grad() != p.slot.defined();
    };
    if (std::ranges::any_of(parameters_, frozen_or_thawed)) build_buckets();
    for (Bucket& bucket : buckets_) bucket.missing = bucket.members.size();
    launched_ = 0;
    needs_second_round_ = false;
    begins_sum_ = !ordered_ || std::exchange(ordered_->begins_step, false);
    pass_.arm([this] { end_pass(); }, [this] { finish_round(); });
  }

  /// Starts reducing the next bucket. A member without a gradient contributes zeros.
  void launch_next() {
    Bucket& bucket = buckets_[launched_++];
    for (const Parameter* member : bucket.members) {
      if (!member->tensor.grad().defined()) member->slot.zero_();
    }
    const std::string label = "the gradients from " + bucket.members.back()->name;
    if (ordered_) return add_in_order(bucket, label);
    bucket.finish = options_.comm_hook
                        ? options_.comm_hook(bucket.flat, group_)
                        : average_in(bucket.flat.dtype(), bucket.flat, group_, label);
  }

  void add_in_order(Bucket& bucket, const std::string& label) {
    // The terms that arrive take as much memory as the bucket, so the previous bucket's are added
    // and freed before this one starts.
    if (launched_ > 1) buckets_[launched_ - 2].take_next_step();
    const auto add =
        ordered_->add(array_of(bucket.flat), array_of(bucket.own_total), begins_sum_, label);
    bucket.finish = [=, this, &bucket] {
      add();
      if (!settings_->sync) return;
      bucket.finish = [work = group_.all_gather_async(bucket.flat, bucket.own_total,
                                                      label)]() mutable { work.wait(); };
    };
  }

  void wait_for_buckets() {
    for (Bucket& bucket : buckets_) {
      while (bucket.finish) bucket.take_next_step();
    }
  }

  void finish_round() {
    for (Parameter& parameter : parameters_) parameter.counted = false;
    wait_for_buckets();
  }

  /// In an exact run, between microbatches: clears the gradients, so that the next backward writes
  /// over the buckets and does not add to them.
  void clear_for_next_term() {
    finish_round();
    for (const Parameter& parameter : parameters_) {
      if (parameter.slot.defined()) parameter.tensor.set_grad({});
    }
  }

  /// Runs when backward ends. It finishes all buckets, gives a gradient to each parameter that any
  /// rank used, and runs the user's gradient hooks on the averages.
  void end_pass() {
    while (launched_ < buckets_.size()) launch_next();  // those held up by an unused parameter
    std::vector<bool> used_here;
    used_here.reserve(parameters_.size());
    for (Parameter& p : parameters_) {
      p.used = (p.used && !begins_sum_) || (p.written && p.tensor.grad().defined());
      used_here.push_back(p.used);
    }
    if (ordered_ && !settings_->sync) return clear_for_next_term();
    UsageVote vote(group_, std::move(used_here));
    finish_round();

    std::vector<Tensor> averaged;
    for (std::size_t i = 0; i < parameters_.size(); ++i) {
      Parameter& parameter = parameters_[i];
      if (parameter.slot.defined() && vote.used_anywhere(i)) {
        if (!parameter.tensor.grad().defined()) parameter.tensor.set_grad(parameter.slot);
        averaged.push_back(parameter.tensor);
      }
      parameter.written = false;
    }
    if (needs_second_round_) {
      for (launched_ = 0; launched_ < buckets_.size();) launch_next();
      wait_for_buckets();
    }
    std::for_each(averaged.rbegin(), averaged.rend(), sharding::run_gradient_hooks);
  }

  dist::ProcessGroup group_;
  dist::DDPOptions options_;
  std::shared_ptr<OrderedSum> ordered_;
  std::shared_ptr<const nn::CallSettings> settings_;
  std::function<void()> check_parameters_;
  std::vector<Parameter> parameters_;
  std::vector<Bucket> buckets_;
  std::size_t launched_ = 0;
  bool needs_second_round_ = false;
  bool begins_sum_ = true;
  OncePerBackward pass_;
};

}  // namespace

void attach_ddp(const std::shared_ptr<nn::Module>& model, const dist::ProcessGroup& group,
                const dist::DDPOptions& options, std::shared_ptr<OrderedSum> ordered) {
  check(options.bucket_cap_mb >= 0, "DDP: bucket_cap_mb cannot be negative, got {}",
        options.bucket_cap_mb);
  check(!options.comm_hook || !kernels::same_bits_asked(),
        "DDP: --exact cannot be combined with a comm_hook, whose sums depend on the ranks");
  const auto reducer = std::make_shared<Reducer>(*model, group, options, std::move(ordered),
                                                 prepare_for_averaging("DDP", model, group));

  // This empty hook makes the model own the reducer. The reducer owns the parameters, so their
  // callbacks hold it weakly, to avoid a cycle.
  model->register_forward_pre_hook([reducer](const std::vector<Tensor>& /*inputs*/) {});
  const std::weak_ptr weak = reducer;
  model->call_settings()->join_backward = [weak] { weak.lock()->join_pass(); };
  const nn::NamedTensors parameters = held_here(model->named_parameters());
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const auto before_write = [=] {
      if (const auto alive = weak.lock()) alive->before_write(i);
    };
    const auto accumulated = [=] {
      const auto alive = weak.lock();
      check(alive != nullptr, "DDP: backward reached a parameter whose model no longer exists");
      alive->on_gradient(i);
    };
    sharding::take_over_gradient(parameters[i].second, {before_write, accumulated});
    note_copies(parameters[i].second, group);
  }
}

}  // namespace shardgrad::detail

namespace shardgrad::dist {

std::function<void()> fp16_compress_hook(const Tensor& bucket, const ProcessGroup& group) {
  return detail::average_in(float16, bucket, group, "compressed gradients");
}

std::function<void()> bf16_compress_hook(const Tensor& bucket, const ProcessGroup& group) {
  return detail::average_in(bfloat16, bucket, group, "compressed gradients");
}

}  // namespace shardgrad::dist
