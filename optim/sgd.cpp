#include "shardgrad/optim/sgd.h"

#include "shardgrad/autograd/ops/creation.h"
#include "shardgrad/autograd/ops/elementwise.h"
#include "shardgrad/core/check.h"
#include "shardgrad/core/trace.h"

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

void SGD::step_unless(const Tensor& skip) {
  skip.device().type == DeviceType::cpu || is_offloaded() ? Optimizer::step_unless(skip)
                                                          : update(skip);
}

void SGD::update(const Tensor& skip) {
  const TraceScope span("SGD", "optimizer");
  for (std::size_t index = 0; index < group_count(); ++index) {
    const auto& [params, settings] = param_group(index);
    const double momentum = settings.at("momentum");
    const double weight_decay = settings.at("weight_decay");
    for (const Tensor& parameter : params) {
      Tensor direction = gradient_of(parameter);
      if (!direction.defined()) continue;
      const Tensor skipping = skip.defined() ? skip.to(parameter.device()) : skip;
      const auto unless_skipped = [&](const Tensor& change, const Operand& otherwise) {
        return skip.defined() ? where(skipping, otherwise, change) : change;
      };
      const Tensor value = begin_update(parameter);
      if (weight_decay != 0) direction = direction + weight_decay * value;
      if (momentum != 0) {
        State& state = state_of(parameter);
        if (skip.defined() && !state.skipped.defined())
          state.skipped = zeros_like(skipping).to(int64);
        const Tensor& velocity = state.slots[0];
        // As in PyTorch, the first step that is not skipped is not dampened.
        Tensor push = direction;
        if (const double dampening = settings.at("dampening"); dampening != 0 && state.step > 0) {
          push = direction * (1 - dampening);
          if (state.skipped.defined()) push = where(state.skipped == state.step, direction, push);
        }
        velocity.copy_(unless_skipped((momentum * velocity).add_(push), velocity));
        ++state.step;
        if (skip.defined()) state.skipped += skipping;
        direction = settings.at("nesterov") != 0 ? direction + momentum * velocity : velocity;
      }
      end_update(parameter, value.add_(unless_skipped(direction, 0), -settings.at("lr")));
    }
  }
}

}  // namespace shardgrad::optim
