#include "shardgrad/distributed/strategies/fsdp/flat_parameters.h"

#include <algorithm>

#include "shardgrad/autograd/engine.h"
#include "shardgrad/autograd/sharding.h"
#include "shardgrad/autograd/tensor_impl.h"
#include "shardgrad/distributed/groups/communicator.h"
#include "shardgrad/distributed/strategies/replicas.h"
#include "shardgrad/kernels/square_bins.h"
#include "shardgrad/optim/offload.h"

// FSDP's memory and collectives; fsdp.cpp decides when each of them happens. The constructor lays
// the parameters out, and keeps this rank's shard. `start_gather` fetches the whole weights, and
// `start_reduce` and `finish_reduce` turn a whole gradient into a shard of the average.
namespace shardgrad::detail {
namespace {

static_assert(flat_alignment % kernels::SquareBins::group == 0,
              "an exact run's gradient norm would depend on where the shards end");

Array& shard_grad(const Tensor& parameter) { return impl_of(parameter).shard->grad; }
Array& whole_grad(const Tensor& parameter) { return leaf_of("FSDP", parameter).grad; }

/// A buffer that has no memory until it is acquired. Until then, reading it throws `absence`.
Array flat_buffer(std::int64_t size, DType dtype, Device device, MemoryKind kind,
                  std::string absence = {}) {
  Array buffer = Array::released({size}, dtype, device, std::move(absence));
  buffer.storage().classify(kind);
  return buffer;
}

/// Gives `whole` permanent memory, and returns that memory. From now on, releasing `whole` only
/// makes it unreadable, and acquiring it shows the same values again.
Array back_for_good(const Array& whole, MemoryKind kind) {
  Array memory = flat_buffer(whole.numel(), whole.dtype(), whole.device(), kind);
  memory.storage().acquire();
  whole.move_onto(memory);
  whole.storage().release();
  return memory;
}

}  // namespace

FlatParameters::FlatParameters(std::string name, const std::vector<Tensor>& parameters,
                               const ShardingGroups& groups, const dist::FSDPOptions& options)
    : name_(std::move(name)),
      group_(Communicator::of(groups.shards)),
      copies_(groups.copies ? Communicator::of(*groups.copies) : nullptr),
      ordered_(groups.ordered),
      keeps_whole_gradients_(options.sharding_strategy == dist::ShardingStrategy::zero1) {
  std::int64_t elements = 0;
  for (const Tensor& tensor : parameters) {
    members_.push_back({tensor, elements});
    elements += round_up(tensor.numel(), flat_alignment);
  }
  const std::int64_t size = round_up(ceil_div(elements, group_->size()),
                                     flat_alignment * (ordered_ && copies_ ? copies_->size() : 1));
  const DType dtype = parameters[0].dtype();
  const Device device = parameters[0].device();
  shard_ = flat_buffer(size, dtype, device, MemoryKind::weights);
  grad_shard_ = flat_buffer(size, dtype, device, MemoryKind::gradients);
  weights_ = flat_buffer(
      size * group_->size(), options.mixed_precision.param_dtype.value_or(dtype), device,
      MemoryKind::gathered,
      fmt::format(
          "a parameter of {} was read while it is sharded: use it inside that module's forward, "
          "called through its handle, or gather a copy without gradients with full_tensor() or "
          "state_dict()",
          name_));
  gradients_ = flat_buffer(
      weights_.numel(), options.mixed_precision.reduce_dtype.value_or(dtype), device,
      MemoryKind::gathered,
      fmt::format("a parameter of {} got a gradient from outside that module's forward", name_));
  if (options.sharding_strategy != dist::ShardingStrategy::full) {
    const Array kept = back_for_good(weights_, MemoryKind::weights);
    if (kept.dtype() == dtype) shard_ = own_shard(kept);
  }
  shard_.storage().acquire();
  kernels::fill(shard_, 0);

  const std::int64_t start = size * group_->rank();
  for (Member& member : members_) {
    const auto in_shard = [&](std::int64_t offset) {
      return std::clamp<std::int64_t>(offset - start, 0, size);
    };
    member.local_offset = in_shard(member.offset);
    member.local_count = in_shard(member.offset + member.tensor.numel()) - member.local_offset;
    make_sharded(member.tensor,
                 member.local_count > 0 ? start + member.local_offset - member.offset : 0,
                 local_part(shard_, member), group_, whole_part(weights_, member));
    member.tensor.set_grad_destination(wrap(whole_part(gradients_, member)));
    sharding::take_over_gradient(member.tensor);
    if (groups.copies) note_copies(member.tensor, *groups.copies);
  }
}

Array FlatParameters::whole_part(const Array& whole, const Member& member) {
  return whole.narrow(0, member.offset, member.tensor.numel()).view(member.tensor.shape());
}

Array FlatParameters::local_part(const Array& shard, const Member& member) {
  return shard.narrow(0, member.local_offset, member.local_count);
}

Array FlatParameters::own_shard(const Array& whole) const {
  return whole.narrow(0, shard_.numel() * group_->rank(), shard_.numel());
}

Array FlatParameters::own_total() const {
  if (!copies_) return grad_shard_;
  const std::int64_t size = grad_shard_.numel() / copies_->size();
  return grad_shard_.narrow(0, size * copies_->rank(), size);
}

bool FlatParameters::awaits_gradients() const {
  return std::ranges::any_of(members_, awaits_gradient, &Member::tensor);
}

bool FlatParameters::is_frozen() const {
  return std::ranges::none_of(members_, &Tensor::requires_grad, &Member::tensor);
}

bool FlatParameters::has_gradients() const {
  return std::ranges::any_of(members_,
                             [](const Member& m) { return shard_grad(m.tensor).defined(); });
}

bool FlatParameters::is_part_of_weights(const Tensor& tensor) const {
  return sharding::shares_memory(tensor, members_[0].tensor);
}

void FlatParameters::start_gather() {
  const bool changed =
      std::exchange(gathered_version_, shard_.storage().version()) != shard_.storage().version();
  const bool stale = std::exchange(update_expected_, false) || changed;
  if (weights_.storage().resident() && !stale) return;
  finish_gather();
  // Backward refuses a saved tensor whose version has changed. Gathering the same values again is
  // no change, so the version moves only if the shard's has.
  if (changed) weights_.storage().bump_version();
  weights_.storage().acquire();
  if (weights_.storage().borrowed() && !stale) return;  // hidden, but still up to date
  const bool converts = shard_.dtype() != weights_.dtype();
  if (converts) kernels::copy(shard_, own_shard(weights_));
  gathering_ = group_->all_gather(weights_, converts ? own_shard(weights_) : shard_, name_);
}

void FlatParameters::release_weights() {
  finish_gather();
  weights_.storage().release();
}

void FlatParameters::expect_update() { update_expected_ = update_expected_ || has_gradients(); }

void FlatParameters::open_gradients() {
  finish_reduce();
  if (is_frozen()) return;
  if (keeps_whole_gradients_ && !gradients_.storage().borrowed()) {
    const Array kept = back_for_good(gradients_, MemoryKind::gradients);
    if (kept.dtype() == shard_.dtype()) grad_shard_ = own_shard(kept);
  }
  gradients_.storage().acquire();
  if (!keeps_whole_gradients_) return;
  finish_sync();
  // Under ZeRO-1 the shard lies inside the whole gradient, so backward is about to write over any
  // earlier average. Move that out of the way first.
  for (const Member& member : members_) move_out_of_buffer(shard_grad(member.tensor));
}

void FlatParameters::start_reduce() {
  if (!has_unreduced_gradients()) return;
  finish_sync();
  // Only the padding, and parameters that backward did not reach, need zeros.
  std::int64_t written = 0;
  const auto zero_up_to = [&](std::int64_t end) {
    if (end > written) kernels::fill(gradients_.narrow(0, written, end - written), 0);
  };
  for (Member& member : members_) {
    if (!shard_grad(member.tensor).defined()) member.provisional = true;
    if (!std::exchange(whole_grad(member.tensor), {}).defined()) continue;
    member.reached = true;
    zero_up_to(member.offset);
    written = member.offset + member.tensor.numel();
  }
  zero_up_to(gradients_.numel());

  grad_shard_.storage().acquire();
  if (ordered_) {
    if (reduced_in_this_pass_) OrderedSum::refuse_inner_backward();
    wait_for_reduction_ = ordered_->add(gradients_, own_total(), !has_gradients(), name_);
    reduced_ = grad_shard_;
  } else {
    const bool shard_is_free = !has_gradients() || keeps_whole_gradients_;
    const bool direct = shard_is_free && gradients_.dtype() == grad_shard_.dtype();
    reduced_ = direct ? grad_shard_ : own_shard(gradients_);
    wait_for_reduction_ = [work = group_->reduce_scatter(reduced_, gradients_, dist::ReduceOp::avg,
                                                         name_)]() mutable { work.wait(); };
  }
  reduced_in_this_pass_ = true;
}

void FlatParameters::finish_reduce() {
  if (!reduced_.defined()) return;
  wait_for_reduction_();
  wait_for_reduction_ = nullptr;
  const Array reduced = std::exchange(reduced_, {});
  for (const Member& member : members_) {
    const Array home = local_part(grad_shard_, member);
    const Array fresh = local_part(reduced, member);
    if (Array& grad = shard_grad(member.tensor); grad.defined()) {
      if (ordered_) continue;  // the ordered sum already includes the earlier gradient
      kernels::map(kernels::functor::Add{}, {grad, fresh}, home);
      grad.move_onto(home);
      grad.storage().bump_version();
    } else {
      if (!reduced.same_view(grad_shard_)) kernels::copy(fresh, home);
      grad = gradient_in(home);
    }
  }
  gradients_.storage().release();
  unsynced_ = copies_ != nullptr;
}

void FlatParameters::start_sync() {
  if (!std::exchange(unsynced_, false)) return;
  // The part that an earlier sync averaged is equal on all copies, so averaging it again leaves it
  // as it is.
  syncing_ = ordered_ ? copies_->all_gather(grad_shard_, own_total(), name_)
                      : copies_->all_reduce(grad_shard_, dist::ReduceOp::avg, name_);
}

void FlatParameters::start_downloads() {
  if (copies_) return;  // the gradients have yet to be averaged between the copies
  for (const Member& member : members_) {
    if (const auto offload = Offload::of(member.tensor)) offload->start_download(member.tensor);
  }
}

void FlatParameters::report_usage(std::vector<bool>& reached) const {
  for (const Member& member : members_) reached.push_back(member.reached);
}

std::size_t FlatParameters::settle_usage(UsageVote& vote, std::size_t first,
                                         std::vector<Tensor>& used) {
  for (Member& member : members_) {
    // No rank reaches a frozen parameter, so there is no need to wait for the vote on one.
    const bool is_open = reduced_in_this_pass_ && member.tensor.requires_grad();
    const bool summed_earlier =
        ordered_ && !member.provisional && shard_grad(member.tensor).defined();
    if (member.reached || summed_earlier || (is_open && vote.used_anywhere(first))) {
      used.push_back(member.tensor);
    } else if (member.provisional) {
      drop_gradient(shard_grad(member.tensor));
    }
    member.reached = member.provisional = false;
    ++first;
  }
  reduced_in_this_pass_ = false;
  // Parameters that were frozen after they had been trained give their gradient memory back.
  if (grad_shard_.storage().resident() && is_frozen() && !has_gradients()) {
    gradients_.storage().borrow(nullptr);
    grad_shard_ =
        flat_buffer(shard_.numel(), shard_.dtype(), shard_.device(), MemoryKind::gradients);
    unsynced_ = false;
  }
  return first;
}

void FlatParameters::abandon_gradients() {
  finish_reduce();
  finish_sync();
  reduced_in_this_pass_ = false;
  for (Member& member : members_) {
    // The ranks cannot vote after a failure, so each drops the gradients that this pass created.
    if (member.provisional) drop_gradient(shard_grad(member.tensor));
    member.reached = member.provisional = false;
    if (!keeps_whole_gradients_) whole_grad(member.tensor) = {};
  }
  // Under ZeRO-1 the whole gradient stays, because it holds the earlier microbatches.
  if (!keeps_whole_gradients_) gradients_.storage().release();
}

}  // namespace shardgrad::detail
