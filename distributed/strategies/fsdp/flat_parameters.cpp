#include "shardgrad/distributed/strategies/fsdp/flat_parameters.h"

#include <algorithm>

#include "shardgrad/autograd/tensor_impl.h"

namespace shardgrad::detail {
namespace {

Array& shard_grad(const Tensor& parameter) { return impl_of(parameter).shard->grad; }
Array& whole_grad(const Tensor& parameter) { return leaf_of("FSDP", parameter).grad; }

}  // namespace

FlatParameters::FlatParameters(std::string name, const nn::NamedTensors& parameters,
                               ShardingGroups groups, const dist::FSDPOptions& options)
    : name_(std::move(name)), group_(std::move(groups.shards)), copies_(std::move(groups.copies)) {
  if (parameters.empty()) return;
  const DType dtype = parameters[0].second.dtype();
  const Device device = parameters[0].second.device();
  std::int64_t elements = 0;
  for (const auto& [parameter_name, tensor] : parameters) {
    check(tensor.dtype() == dtype && tensor.device() == device,
          "FSDP: the parameters of {} must share a dtype and a device: {} is {} on {}, and {} is "
          "{} on {}",
          name_, parameters[0].first, dtype, device, parameter_name, tensor.dtype(),
          tensor.device());
    members_.push_back({tensor, elements});
    elements += round_up(tensor.numel(), flat_alignment);
  }

  make_buffers(elements, options);

  const std::int64_t start = shard_size_ * group_->rank();
  for (Member& member : members_) {
    const auto in_shard = [&](std::int64_t offset) {
      return std::clamp<std::int64_t>(offset - start, 0, shard_size_);
    };
    member.local_offset = in_shard(member.offset);
    member.local_count = in_shard(member.offset + member.tensor.numel()) - member.local_offset;
    make_sharded(member.tensor,
                 member.local_count > 0 ? start + member.local_offset - member.offset : 0,
                 shard_.narrow(0, member.local_offset, member.local_count), group_,
                 whole_part(weights_, member));
    member.tensor.set_grad_destination(wrap(whole_part(gradients_, member)));
  }
}

void FlatParameters::make_buffers(std::int64_t elements, const dist::FSDPOptions& options) {
  const DType dtype = members_[0].tensor.dtype();
  const Device device = members_[0].tensor.device();
  shard_size_ = round_up(ceil_div(elements, group_->size()), flat_alignment);
  const Shape all{shard_size_ * group_->size()};
  const auto make = [&](Array& whole, Array& shard, std::optional<DType> whole_dtype, bool kept,
                        MemoryKind kind, const std::string& absence) {
    shard = Array::released({shard_size_}, dtype, device, {});
    shard.storage().classify(kind);
    whole = Array::released(all, whole_dtype.value_or(dtype), device, absence);
    whole.storage().classify(kept ? kind : MemoryKind::gathered);
    if (!kept) return;
    whole.storage().acquire();
    if (whole.dtype() == dtype) shard = own_shard(whole);
    whole = whole.window(absence);
  };
  make(weights_, shard_, options.mixed_precision.param_dtype,
       options.sharding_strategy != dist::ShardingStrategy::full, MemoryKind::weights,
       fmt::format(
           "a parameter of {} was read while it is sharded: use it inside that module's forward, "
           "called through its handle, or gather it with full_tensor() or state_dict()",
           name_));
  make(gradients_, grad_shard_, options.mixed_precision.reduce_dtype,
       options.sharding_strategy == dist::ShardingStrategy::zero1, MemoryKind::gradients,
       fmt::format("a parameter of {} got a gradient from outside that module's forward", name_));
  shard_.storage().acquire();
  kernels::fill(shard_, 0);
}

Array FlatParameters::whole_part(const Array& whole, const Member& member) {
  return whole.narrow(0, member.offset, member.tensor.numel()).view(member.tensor.shape());
}

Array FlatParameters::own_shard(const Array& whole) const {
  return whole.narrow(0, shard_size_ * group_->rank(), shard_size_);
}

bool FlatParameters::is_part_of_weights(const Tensor& tensor) const {
  return !members_.empty() && &impl_of(tensor).array.storage() == &weights_.storage();
}

void FlatParameters::start_gather() {
  if (members_.empty()) return;
  const bool changed =
      std::exchange(gathered_version_, shard_.storage().version()) != shard_.storage().version();
  if (weights_.storage().resident() && !changed) return;
  finish_gather();
  // Refilling with the same values is no write, as far as saved tensors are concerned.
  if (changed) weights_.storage().bump_version();
  weights_.storage().acquire();
  if (weights_.storage().borrowed() && !changed) return;  // they were only hidden
  const bool converts = shard_.dtype() != weights_.dtype();
  if (converts) kernels::copy(shard_, own_shard(weights_));
  gathering_ = group_->all_gather(weights_, converts ? own_shard(weights_) : shard_, name_);
}

void FlatParameters::release_weights() {
  finish_gather();
  if (!members_.empty()) weights_.storage().release();
}

void FlatParameters::open_gradients() {
  finish_reduce();
  if (std::ranges::none_of(members_, &Tensor::requires_grad, &Member::tensor)) return;
  gradients_.storage().acquire();
  if (!gradients_.storage().borrowed()) return;
  finish_sync();
  for (const Member& member : members_) {  // backward is about to write over an earlier average
    Array& grad = shard_grad(member.tensor);
    if (grad.defined()) grad = kernels::clone(grad, grad.dtype());
  }
}

void FlatParameters::start_reduce() {
  if (!has_unreduced_gradients()) return;
  finish_sync();
  // Only the padding, and parameters that backward did not reach, need zeros.
  std::int64_t written = 0;
  const auto zero_up_to = [&](std::int64_t end) {
    if (end > written) kernels::fill(gradients_.narrow(0, written, end - written), 0);
  };
  bool accumulating = false;
  for (Member& member : members_) {
    const bool had_gradient = shard_grad(member.tensor).defined();
    accumulating = accumulating || had_gradient;
    if (!had_gradient) member.unproven = true;
    if (!std::exchange(whole_grad(member.tensor), {}).defined()) continue;
    member.unproven = false;
    zero_up_to(member.offset);
    written = member.offset + member.tensor.numel();
  }
  zero_up_to(gradients_.numel());

  grad_shard_.storage().acquire();
  grad_shard_.storage().bump_version();
  const bool direct = gradients_.dtype() == grad_shard_.dtype() &&
                      (!accumulating || gradients_.storage().borrowed());
  reduced_ = direct ? grad_shard_ : own_shard(gradients_);
  reducing_ = group_->reduce_scatter(reduced_, gradients_, dist::ReduceOp::avg, name_);
}

void FlatParameters::finish_reduce() {
  if (!reduced_.defined()) return;
  reducing_.wait();
  const Array reduced = std::exchange(reduced_, {});
  for (const Member& member : members_) {
    const Array home = grad_shard_.narrow(0, member.local_offset, member.local_count);
    const Array fresh = reduced.narrow(0, member.local_offset, member.local_count);
    if (const Array earlier = std::exchange(shard_grad(member.tensor), home); earlier.defined()) {
      kernels::map(kernels::functor::Add{}, {earlier, fresh}, home);
    } else if (!reduced.same_view(grad_shard_)) {
      kernels::copy(fresh, home);
    }
  }
  gradients_.storage().release();
  unsynced_ = copies_ != nullptr;
}

void FlatParameters::start_sync() {
  // What was averaged before is the same on all copies, so it can be averaged again.
  if (std::exchange(unsynced_, false))
    syncing_ = copies_->all_reduce(grad_shard_, dist::ReduceOp::avg, name_);
}

void FlatParameters::discard_gradients() {
  reducing_.wait();
  finish_sync();
  reduced_ = {};
  for (Member& member : members_) {
    whole_grad(member.tensor) = {};
    if (std::exchange(member.unproven, false)) shard_grad(member.tensor) = {};
  }
  if (!members_.empty()) gradients_.storage().release();
}

void FlatParameters::report_usage(std::vector<bool>& used) const {
  for (const Member& member : members_) used.push_back(!member.unproven);
}

std::size_t FlatParameters::settle_usage(UsageVote& vote, std::size_t first) {
  for (Member& member : members_) {
    // A frozen parameter is unused everywhere, so there is no need to wait for the vote.
    const bool unused =
        member.unproven && (!member.tensor.requires_grad() || !vote.used_anywhere(first));
    if (unused) shard_grad(member.tensor) = {};
    member.unproven = false;
    ++first;
  }
  return first;
}

}  // namespace shardgrad::detail
