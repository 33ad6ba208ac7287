#include "shardgrad/distributed/fsdp/flat_parameters.h"

#include <algorithm>

#include "shardgrad/autograd/tensor_impl.h"

namespace shardgrad::detail {
namespace {

Array& shard_grad(const Tensor& parameter) { return impl_of(parameter).shard->grad; }
Array& whole_grad(const Tensor& parameter) { return leaf_of("FSDP", parameter).grad; }

}  // namespace

FlatParameters::FlatParameters(std::string name, const nn::NamedTensors& parameters,
                               std::shared_ptr<Communicator> group,
                               const dist::MixedPrecision& precision)
    : name_(std::move(name)), group_(std::move(group)) {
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

  const std::int64_t shard_size = round_up(ceil_div(elements, group_->size()), flat_alignment);
  const Shape whole{shard_size * group_->size()};
  shard_ = kernels::zeros({shard_size}, dtype, device);
  grad_shard_ = Array::released({shard_size}, dtype, device, {});
  weights_ = Array::released(
      whole, precision.param_dtype.value_or(dtype), device,
      fmt::format("a parameter of {} was read while it is sharded: use it inside that module's "
                  "forward, called "
                  "through its handle, or gather it with full_tensor() or state_dict()",
                  name_));
  gradients_ = Array::released(
      whole, precision.reduce_dtype.value_or(dtype), device,
      fmt::format("a parameter of {} got a gradient from outside that module's forward", name_));

  const std::int64_t shard_start = shard_size * group_->rank();
  for (Member& member : members_) {
    member.local_offset = std::clamp<std::int64_t>(member.offset - shard_start, 0, shard_size);
    member.local_count = std::clamp<std::int64_t>(
                             member.offset + member.tensor.numel() - shard_start, 0, shard_size) -
                         member.local_offset;
    const Run owned{member.local_count > 0 ? shard_start + member.local_offset - member.offset : 0,
                    member.local_count};
    make_sharded(member.tensor,
                 {.value = shard_.narrow(0, member.local_offset, member.local_count),
                  .runs = {owned},
                  .group = group_},
                 whole_part(weights_, member));
    member.tensor.set_grad_destination(wrap(whole_part(gradients_, member)));
  }
}

Array FlatParameters::whole_part(const Array& whole, const Member& member) {
  return whole.narrow(0, member.offset, member.tensor.numel()).view(member.tensor.shape());
}

Array FlatParameters::own_shard(const Array& whole) const {
  return whole.narrow(0, shard_.numel() * group_->rank(), shard_.numel());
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
  kernels::copy(shard_, own_shard(weights_));
  gathering_ = group_->all_gather(weights_, own_shard(weights_), name_);
}

void FlatParameters::release_weights() {
  finish_gather();
  if (!members_.empty()) weights_.storage().release();
}

void FlatParameters::open_gradients() {
  finish_reduce();
  if (std::ranges::any_of(members_, &Tensor::requires_grad, &Member::tensor))
    gradients_.storage().acquire();
}

void FlatParameters::start_reduce() {
  if (members_.empty() || !gradients_.storage().resident() || reduced_.defined()) return;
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
  reduced_ = accumulating || gradients_.dtype() != grad_shard_.dtype() ? own_shard(gradients_)
                                                                       : grad_shard_;
  reducing_ = group_->reduce_scatter(reduced_, gradients_, dist::ReduceOp::avg, name_);
}

void FlatParameters::finish_reduce() {
  if (!reduced_.defined()) return;
  reducing_.wait();
  const Array reduced = std::exchange(reduced_, {});
  for (const Member& member : members_) {
    Array& grad = shard_grad(member.tensor);
    const bool accumulate = grad.defined();
    if (!accumulate) grad = grad_shard_.narrow(0, member.local_offset, member.local_count);
    if (!reduced.same_view(grad_shard_))
      kernels::write(reduced.narrow(0, member.local_offset, member.local_count),
                     {grad, accumulate});
  }
  gradients_.storage().release();
}

void FlatParameters::discard_gradients() {
  reducing_.wait();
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
