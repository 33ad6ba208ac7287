#pragma once

#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "shardgrad/autograd/modes.h"

namespace shardgrad {
namespace detail {

class Recomputation;

/// While it lives, ops drop what they save, and backward gets it back by calling `forward` again.
class [[nodiscard]] RecomputeOnDemand {
 public:
  RecomputeOnDemand(Recompute policy, std::function<void()> forward,
                    const std::vector<Tensor>& inputs);

 private:
  std::shared_ptr<Recomputation> again_;
  SavedTensorHooks hooks_;
  Scoped<KeptResults*> keeping_;
};

}  // namespace detail

/// Whether `checkpoint` is running a function for the second time. A `forward` that updates state,
/// such as a running mean, should leave that alone then.
inline bool is_recomputing() { return detail::modes().recomputing; }

/// Returns `function(arguments...)` without keeping what its ops save for backward. Backward runs
/// it again, with the same random numbers and autocast mode.
///
/// The function and its arguments are copied for that, so capture by value, or what outlives
/// backward.
template <class Function, class... Arguments>
// NOLINTNEXTLINE(performance-unnecessary-value-param): calling the copy may change it
auto checkpoint(Recompute policy, Function function, Arguments... arguments) {
  if (!is_grad_enabled()) return function(arguments...);
  std::vector<Tensor> inputs;
  (detail::for_each_tensor(arguments, [&](const Tensor& input) { inputs.push_back(input); }), ...);
  const detail::RecomputeOnDemand scope(policy, [=]() mutable { function(arguments...); }, inputs);
  return function(arguments...);
}

/// The same with the policy `full`, or in a `Trainer` with the one that its settings name.
template <class Function, class... Arguments>
auto checkpoint(Function function, Arguments... arguments) {
  return shardgrad::checkpoint(detail::modes().policy, std::move(function),
                               std::move(arguments)...);
}

}  // namespace shardgrad
