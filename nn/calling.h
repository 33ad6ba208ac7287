#pragma once

#include <concepts>
#include <functional>
#include <optional>
#include <tuple>
#include <type_traits>
#include <vector>

#include "shardgrad/autograd/tensor.h"

namespace shardgrad {
namespace nn {

class Module;

/// The settings through which a parallel strategy changes how a model is called, where hooks are
/// not enough. The model holds them, so they apply through every handle.
struct CallSettings {
  /// Calls `replica` with `inputs` in place of the tensors among the caller's arguments, and
  /// returns the tensors in its result.
  using CallReplica =
      std::function<std::vector<Tensor>(Module& replica, const std::vector<Tensor>& inputs)>;

  /// Whether backward combines the ranks' gradients. It is false under `no_sync`.
  bool sync = true;
  /// If set, every call of the model runs under autocast to this dtype.
  std::optional<DType> autocast;
  /// If set, this function runs in place of the model. It divides the inputs among replicas, of
  /// which the model must be one, and joins their outputs.
  std::function<std::vector<Tensor>(const std::vector<Tensor>& inputs, const CallReplica&)>
      replicate;
  /// A pipeline calls this as each microbatch's backward starts. The strategy then takes part in
  /// that backward pass even if the pass reaches no parameter, as when a stage skips its blocks.
  std::function<void()> join_backward;
};

}  // namespace nn

namespace detail {

std::vector<Tensor> tensors_in(auto&... values) {
  std::vector<Tensor> found;
  (for_each_tensor(values, [&](const Tensor& tensor) { found.push_back(tensor); }), ...);
  return found;
}

/// Puts `tensors` in the places where `tensors_in` found the old ones. `value` must be the caller's
/// own copy, because even its const tensors are overwritten.
void replace_tensors_in(auto& value, const std::vector<Tensor>& tensors) {
  std::size_t next = 0;
  for_each_tensor(value, [&](const Tensor& old) { const_cast<Tensor&>(old) = tensors.at(next++); });
}

/// Stricter than `std::copy_constructible`, which holds for a struct with a vector of `unique_ptr`s
/// although copying one does not compile.
template <class T>
constexpr bool surely_copyable() {
  if constexpr (!requires { sizeof(T); }) {
    return false;
  } else if constexpr (requires { requires !std::same_as<typename T::value_type, T>; }) {
    return std::copy_constructible<T> && surely_copyable<typename T::value_type>();
  } else if constexpr (requires { typename std::tuple_size<T>::type; }) {
    return []<std::size_t... i>(std::index_sequence<i...>) {
      return (surely_copyable<std::decay_t<std::tuple_element_t<i, T>>>() && ...);
    }(std::make_index_sequence<std::tuple_size_v<T>>());
  } else {
    return std::copy_constructible<T> &&
           (std::same_as<T, Tensor> || std::is_trivially_copyable_v<T> ||
            requires(T& value) { value.tensors(); });
  }
}

}  // namespace detail
}  // namespace shardgrad
