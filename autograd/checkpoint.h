#pragma once

#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "shardgrad/autograd/modes.h"

// Activation checkpointing trades time for memory: forward drops the tensors that backward needs,
// and backward computes them again. checkpoint.cpp explains how.
namespace shardgrad {
namespace detail {

class Recomputation;

/// While this guard lives, ops drop the tensors that they would save. Backward gets those tensors
/// back by calling `forward` again.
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
/// such as a running mean, should skip the update in that run.
inline bool is_recomputing() { return detail::modes().recomputing; }

/// Returns `function(arguments...)` without keeping what its ops save for backward. Backward runs
/// the function again, with the same random numbers and autocast mode.
///
/// The function and its arguments are copied for that second run. A lambda should capture by value,
/// or refer only to objects that outlive backward.
template <class Function, class... Arguments>
// NOLINTNEXTLINE(performance-unnecessary-value-param): calling the copy may change it
auto checkpoint(Recompute policy, Function function, Arguments... arguments) {
  if (!is_grad_enabled()) return function(arguments...);
  std::vector<Tensor> inputs;
  (detail::for_each_tensor(arguments, [&](const Tensor& input) { inputs.push_back(input); }), ...);
  const detail::RecomputeOnDemand scope(policy, [=]() mutable { function(arguments...); }, inputs);
  return function(arguments...);
}

/// A `checkpoint` with the policy `Recompute::full`, or in a `Trainer` with the policy that the
/// trainer's settings name.
template <class Function, class... Arguments>
auto checkpoint(Function function, Arguments... arguments) {
  return shardgrad::checkpoint(detail::modes().policy, std::move(function),
                               std::move(arguments)...);
}

}  // namespace shardgrad
