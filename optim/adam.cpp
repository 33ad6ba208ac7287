#include "shardgrad/optim/adam.h"

#include "shardgrad/autograd/tensor_impl.h"
#include "shardgrad/kernels/rounded_weights.h"

namespace shardgrad::detail {
namespace {

std::vector<std::string> adam_slots() { return {"exp_avg", "exp_avg_sq"}; }

}  // namespace

void WithAdamGroups::add_adam_group(std::vector<Tensor> params, const optim::AdamOptions& options) {
  const auto [beta1, beta2] = options.betas;
  check(beta1 < 1 && beta2 < 1, "Adam: betas must be below 1, got {} and {}", beta1, beta2);
  add_group({std::move(params),
             {{"lr", options.lr},
              {"beta1", beta1},
              {"beta2", beta2},
              {"eps", options.eps},
              {"weight_decay", options.weight_decay.value_or(decoupled_ ? 0.01 : 0)}}},
            adam_slots());
}

void WithAdamGroups::update_adam_group(const ParamGroup& group, const Tensor& skip) {
  const std::map<std::string, double>& settings = group.settings;
  std::vector<kernels::Adam::Slot> slots;
  std::vector<std::tuple<Tensor, Tensor, Array>> updates;
  // One launch for each run of parameters on one device.
  const auto flush = [&] {
    if (slots.empty()) return;
    const Device device = slots[0].value.device();
    kernels::launch(
        device, kernels::Adam{slots, settings.at("lr"), settings.at("beta1"), settings.at("beta2"),
                              settings.at("eps"), settings.at("weight_decay"), decoupled_,
                              kernels::move_to(optional_array(skip), device)});
    slots.clear();
    for (const auto& [parameter, value, rounded] : std::exchange(updates, {})) {
      end_update(parameter, value);
      if (rounded.defined()) kernels::keep_rounded(array_of(value), rounded);
    }
  };
  for (const Tensor& parameter : group.params) {
    const Tensor grad = gradient_of(parameter);
    if (!grad.defined()) continue;
    if (!slots.empty() && slots[0].value.device() != grad.device()) flush();
    State& state = state_of(parameter);
    if (skip.defined() && !state.skipped.defined())
      state.skipped = wrap(kernels::zeros({}, int64, parameter.device()));
    const Tensor value = begin_update(parameter);
    const Array rounded = kernels::take_rounded(array_of(value));
    updates.emplace_back(parameter, value, rounded);
    slots.push_back({array_of(value), array_of(grad), array_of(state.slots[0]),
                     array_of(state.slots[1]), ++state.step, optional_array(state.skipped),
                     rounded});
    if (is_offloaded()) flush();  // so that these values go to the card during the next update
  }
  flush();
}

}  // namespace shardgrad::detail

namespace shardgrad::optim {

Adam::Adam(std::vector<Tensor> params, const AdamOptions& options, bool decoupled)
    : WithAdamGroups(detail::adam_slots(), decoupled) {
  add_param_group(std::move(params), options);
}

void Adam::add_param_group(std::vector<Tensor> params, const AdamOptions& options) {
  add_adam_group(std::move(params), options);
}

void Adam::step_unless(const Tensor& skip) {
  skip.device().type == DeviceType::cpu || is_offloaded() ? Optimizer::step_unless(skip)
                                                          : update(skip);
}

void Adam::update(const Tensor& skip) {
  const TraceScope span(decoupled() ? "AdamW" : "Adam", "optimizer");
  for (std::size_t index = 0; index < group_count(); ++index)
    update_adam_group(param_group(index), skip);
}

}  // namespace shardgrad::optim
