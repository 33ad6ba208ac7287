#include "shardgrad/distributed/strategies/replicas.h"

#include "shardgrad/autograd/engine.h"
#include "shardgrad/autograd/ops/creation.h"
#include "shardgrad/autograd/sharding.h"
#include "shardgrad/autograd/tensor_impl.h"
#include "shardgrad/distributed/groups/communicator.h"
#include "shardgrad/nn/cross_sample.h"

namespace shardgrad::detail {
namespace {

std::string summary(const std::string& name, const Tensor& tensor) {
  return fmt::format("{}{} {} {}", tensor.requires_grad() ? "" : "frozen ", name, tensor.dtype(),
                     tensor.shape());
}

/// One barrier for each tensor, with its name, dtype and shape as the label. The ranks compare
/// labels, so a difference throws an error that quotes both.
void check_same_model(const nn::NamedTensors& state, const dist::ProcessGroup& group) {
  std::vector<dist::Work> checks;
  for (const auto& [name, tensor] : state)
    checks.push_back(group.barrier_async("the model's " + summary(name, tensor)));
  checks.push_back(group.barrier_async("the end of the model"));
  checks.back().wait();
}

/// Returns rank 0's random key for each deferred parameter. A rank that initialises its shard from
/// that key gets rank 0's values, so the whole parameter need never exist or be sent.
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
    const bool wrapped =
        sharding::is_taken_over(tensor) || leaf_of(wrapper, tensor).destination.defined();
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
    const Tensor dense = tensor.local().contiguous();
    group.broadcast_async(dense, 0, name).wait();
    if (!tensor.is_contiguous()) sharding::set_local(tensor, dense);
  }
}

void connect_cross_sample_modules(nn::Module& model, const dist::ProcessGroup& group) {
  const std::vector<nn::CrossSampleModule*> modules = nn::cross_sample_modules(model);
  nn::CrossSampleModule::AllReduce all_reduce;
  if (!modules.empty() && group.size() > 1) {
    // In a group of their own, these small sums do not queue behind gradients, whose collectives
    // may also start at different points of backward on different ranks.
    all_reduce = [own = group.split(0)](const Tensor& tensor, const std::string& label) {
      own.all_reduce_async(tensor, dist::ReduceOp::sum, label).wait();
    };
  }
  for (nn::CrossSampleModule* module : modules) module->connect(all_reduce);
}

void note_copies(const Tensor& parameter, const dist::ProcessGroup& group) {
  impl_of(parameter).copies.push_back(Communicator::of(group));
}

std::function<void()> prepare_for_averaging(const char* wrapper,
                                            const std::shared_ptr<nn::Module>& model,
                                            const dist::ProcessGroup& group) {
  make_replicas_equal(wrapper, *model, group);
  if (group.size() > 1) connect_cross_sample_modules(*model, group);
  for (const auto& [name, parameter] : held_here(model->named_parameters()))
    leaf_of(wrapper, parameter).averaged_over = Communicator::of(group);
  auto check_parameters = [wrapper, weak = std::weak_ptr(model)] {
    if (const auto alive = weak.lock())
      refuse_new_parameters(wrapper, *alive, sharding::is_taken_over);
  };
  model->register_forward_pre_hook([=](const std::vector<Tensor>& /*inputs*/) {
    if (is_grad_enabled()) check_parameters();
  });
  return check_parameters;
}

void refuse_new_parameters(const char* wrapper, const nn::Module& model,
                           const std::function<bool(const Tensor&)>& known) {
  for (const auto& [name, tensor] : held_here(model.named_parameters())) {
    check(!tensor.requires_grad() || !tensor.is_leaf() || known(tensor),
          "{}: parameter {} was added or replaced after the model was wrapped, so the ranks would "
          "train it apart; change the model first, or copy values in with nn::init::copy_",
          wrapper, name);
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

struct OncePerBackward::Token {
  Token() = default;
  Token(const Token&) = delete;
  Token& operator=(const Token&) = delete;
  ~Token() {
    try {
      if (clean_up) clean_up();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a failed group fails again
    }
  }

  std::function<void()> clean_up;
};

void OncePerBackward::arm(std::function<void()> at_end, std::function<void()> clean_up) {
  // The engine destroys the callback, and with it the token, whether or not it has run it.
  const auto token = std::make_shared<Token>();
  autograd::on_backward_end([token, at_end = std::move(at_end)] {
    at_end();
    token->clean_up = nullptr;
  });
  token->clean_up = std::move(clean_up);
  token_ = token;
}

}  // namespace shardgrad::detail
