#include "shardgrad/distributed/strategies/replicas.h"

#include "shardgrad/autograd/engine.h"
#include "shardgrad/autograd/ops/creation.h"
#include "shardgrad/autograd/tensor_impl.h"
#include "shardgrad/core/random.h"

namespace shardgrad::detail {
namespace {

std::string summary(const std::string& name, const Tensor& tensor) {
  return fmt::format("{}{} {} {}", tensor.requires_grad() ? "" : "frozen ", name, tensor.dtype(),
                     tensor.shape());
}

/// Equal labels are the check, and a mismatch quotes them.
void check_same_model(const nn::NamedTensors& state, const dist::ProcessGroup& group) {
  std::vector<dist::Work> checks;
  for (const auto& [name, tensor] : state)
    checks.push_back(group.barrier_async("the model's " + summary(name, tensor)));
  checks.push_back(group.barrier_async("the end of the model"));
  checks.back().wait();
}

/// A deferred parameter becomes rank 0's by taking its key, without ever existing whole.
std::vector<std::int64_t> agree_on_keys(const nn::NamedTensors& state,
                                        const dist::ProcessGroup& group) {
  std::vector<std::int64_t> keys;
  for (const auto& [name, tensor] : state) {
    const auto& pending = impl_of(tensor).pending;
    keys.push_back(pending ? static_cast<std::int64_t>(pending->key.key) : 0);
  }
  const Tensor shared = from_data(keys);
  group.broadcast_async(shared, 0, "initial values").wait();
  return shared.to_vector<std::int64_t>();
}

}  // namespace

nn::NamedTensors held_here(nn::NamedTensors tensors) {
  std::erase_if(tensors, [](const auto& named) { return is_elsewhere(named.second); });
  return tensors;
}

void make_replicas_equal(const char* wrapper, const nn::Module& model,
                         const dist::ProcessGroup& group) {
  nn::NamedTensors state = held_here(model.named_parameters());
  std::vector<bool> exists_here;
  for (const auto& [name, tensor] : state) {
    const bool wrapped = leaf_of(wrapper, tensor).destination.defined();
    check(!wrapped, "{}: parameter {} belongs to a model that is already wrapped", wrapper, name);
  }
  for (auto& buffer : held_here(model.named_buffers())) state.push_back(std::move(buffer));
  for (const auto& [name, tensor] : state) exists_here.push_back(!impl_of(tensor).pending);

  check_same_model(state, group);
  const std::vector<std::int64_t> keys = agree_on_keys(state, group);
  UsageVote exists(group, exists_here);
  for (std::size_t i = 0; i < state.size(); ++i) {
    const auto& [name, tensor] = state[i];
    if (!exists.used_anywhere(i)) {
      impl_of(tensor).pending->key.key = static_cast<std::uint64_t>(keys[i]);
      continue;
    }
    const Tensor dense = tensor.detach().contiguous();
    group.broadcast_async(dense, 0, name).wait();
    if (!tensor.is_contiguous()) kernels::copy(array_of(dense), array_of(tensor));
  }
}

UsageVote::UsageVote(const dist::ProcessGroup& group, std::vector<bool> used_here)
    : used_(std::move(used_here)),
      votes_(from_data(used_)),
      counting_(
          group.all_reduce_async(votes_, dist::ReduceOp::max, "which parameters are in use")) {}

bool UsageVote::used_anywhere(std::size_t parameter) {
  if (!used_[parameter] && votes_.defined()) {
    counting_.wait();
    used_ = std::exchange(votes_, {}).to_vector<bool>();
  }
  return used_[parameter];
}

void OncePerBackward::arm(std::function<void()> at_end) {
  const auto token = std::make_shared<bool>();
  autograd::on_backward_end([token, at_end = std::move(at_end)] { at_end(); });
  token_ = token;
}

}  // namespace shardgrad::detail
