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

/// What a strategy changes about calling a model, beyond what hooks can. The model holds it, so it
/// applies through every handle.
struct CallSettings {
  /// Calls `replica` with these tensors in place of the arguments', and returns those of the
  /// result.
  using CallReplica =
      std::function<std::vector<Tensor>(Module& replica, const std::vector<Tensor>& inputs)>;

  /// False under `no_sync`.
  bool sync = true;
  std::optional<DType> autocast;
  /// If set, it runs in place of the model: it divides the inputs among replicas, of which the
  /// model must be one, and joins their outputs.
  std::function<std::vector<Tensor>(const std::vector<Tensor>& inputs, const CallReplica&)>
      replicate;
  /// A pipeline calls it as each microbatch's backward starts. The strategy then takes part in that
  /// pass even if it reaches no parameter, as when a stage skips its blocks.
  std::function<void()> join_backward;
};

}  // namespace nn

namespace detail {

std::vector<Tensor> tensors_in(auto&... values) {
  std::vector<Tensor> found;
  (for_each_tensor(values, [&](const Tensor& tensor) { found.push_back(tensor); }), ...);
  return found;
}

/// The inverse, for a value that is the caller's own copy.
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
