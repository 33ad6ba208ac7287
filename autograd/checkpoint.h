#pragma once

#include <functional>
#include <utility>
#include <vector>

#include "shardgrad/autograd/modes.h"

namespace shardgrad {
namespace detail {

/// A pack hook that drops what it is given, and gets it back by calling `forward` again.
PackHook recompute_on_demand(std::function<void()> forward, const std::vector<Tensor>& inputs);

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
auto checkpoint(Function function, Arguments... arguments) {
  if (!is_grad_enabled()) return function(arguments...);
  std::vector<Tensor> inputs;
  (detail::for_each_tensor(arguments, [&](const Tensor& input) { inputs.push_back(input); }), ...);
  const SavedTensorHooks hooks(
      detail::recompute_on_demand([=]() mutable { function(arguments...); }, inputs));
  return function(arguments...);
}

}  // namespace shardgrad
