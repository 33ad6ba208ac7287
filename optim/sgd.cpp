#include "shardgrad/optim/sgd.h"

#include "shardgrad/autograd/ops/elementwise.h"
#include "shardgrad/core/check.h"

namespace shardgrad::optim {

SGD::SGD(std::vector<Tensor> params, const SGDOptions& options) : Optimizer({"momentum_buffer"}) {
  add_param_group(std::move(params), options);
}

void SGD::add_param_group(std::vector<Tensor> params, const SGDOptions& options) {
  detail::check(!options.nesterov || (options.momentum > 0 && options.dampening == 0),
                "SGD: nesterov needs momentum and no dampening, got {} and {}", options.momentum,
                options.dampening);
  add_group({std::move(params),
             {{"lr", options.lr},
              {"momentum", options.momentum},
              {"dampening", options.dampening},
              {"weight_decay", options.weight_decay},
              {"nesterov", options.nesterov ? 1 : 0}}});
}

void SGD::step() {
  for (std::size_t index = 0; index < group_count(); ++index) {
    const auto& [params, settings] = param_group(index);
    const double momentum = settings.at("momentum");
    const double weight_decay = settings.at("weight_decay");
    for (const Tensor& parameter : params) {
      Tensor direction = parameter.grad();
      if (!direction.defined()) continue;
      const Tensor value = begin_update(parameter);
      if (weight_decay != 0) direction = direction + weight_decay * value;
      if (momentum != 0) {
        State& state = state_of(parameter);
        const Tensor& velocity = state.slots[0];
        velocity.mul_(momentum).add_(direction,
                                     state.step++ == 0 ? 1 : 1 - settings.at("dampening"));
        direction = settings.at("nesterov") != 0 ? direction + momentum * velocity : velocity;
      }
      end_update(parameter, value.add_(direction, -settings.at("lr")));
    }
  }
}

}  // namespace shardgrad::optim
