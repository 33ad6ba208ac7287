#pragma once

#include <memory>
#include <optional>
#include <utility>

#include "shardgrad/autograd/modes.h"
#include "shardgrad/core/error.h"
#include "shardgrad/nn/module.h"

namespace shardgrad {
namespace detail {

using TensorSlots = std::vector<Tensor*>;

/// The tensors inside a value that is the caller's own copy, to be replaced.
TensorSlots slots_in(auto& value) {
  TensorSlots slots;
  for_each_tensor(value,
                  [&](const Tensor& tensor) { slots.push_back(const_cast<Tensor*>(&tensor)); });
  return slots;
}

/// DataParallel's copies of a model.
class Replicas {
 public:
  /// Runs one replica, and returns its outputs.
  using Forward =
      std::function<TensorSlots(std::size_t replica, const std::shared_ptr<nn::Module>&)>;

  Replicas(const std::function<std::shared_ptr<nn::Module>()>& factory,
           const std::vector<Device>& devices);
  Replicas(const Replicas&) = delete;
  Replicas& operator=(const Replicas&) = delete;
  ~Replicas();

  const std::shared_ptr<nn::Module>& first() const;

  template <class T, class... Arguments>
  auto run(const Arguments&... arguments) {
    using Inputs = std::tuple<std::decay_t<const Arguments>...>;
    using Result = decltype(std::apply(std::declval<nn::Handle<T>>(), std::declval<Inputs>()));
    std::vector<Inputs> inputs(size(), Inputs(arguments...));
    std::vector<std::optional<Result>> results(size());
    std::vector<TensorSlots> slots;
    slots.reserve(size());
    for (Inputs& own : inputs) slots.push_back(slots_in(own));
    scatter_and_gather(slots, [&](std::size_t i, const std::shared_ptr<nn::Module>& module) {
      return slots_in(results[i].emplace(
          std::apply(nn::Handle<T>(std::static_pointer_cast<T>(module)), std::move(inputs[i]))));
    });
    return *std::move(results[0]);
  }

 private:
  class Replica;

  std::size_t size() const { return replicas_.size(); }
  /// Leaves the whole outputs in place of the first replica's.
  void scatter_and_gather(const std::vector<TensorSlots>& inputs, const Forward& forward);

  std::vector<std::unique_ptr<Replica>> replicas_;
};

/// What the training loop can change or needs to know about the strategy on a model.
struct StrategyControls {
  bool sync = true;
  std::optional<DType> autocast;
  std::shared_ptr<Replicas> replicas;
};

}  // namespace detail

namespace dist {

/// A model under any strategy, or under none. Its subclasses only add constructors, so a variable
/// of this type can hold whichever is chosen at run time. The strategy itself lives in the model's
/// hooks, and so for as long as the model.
template <class T>
class Parallel : public nn::Handle<T> {
 public:
  explicit Parallel(nn::Handle<T> model) : nn::Handle<T>(std::move(model)) {}

  template <class... Arguments>
  auto operator()(Arguments&&... arguments) const {
    std::optional<DType>& autocast = detail::modes().autocast;
    const detail::Scoped precision(autocast, controls_->autocast ? controls_->autocast : autocast);
    const auto call = [&] {
      return nn::Handle<T>::operator()(std::forward<Arguments>(arguments)...);
    };
    if (!controls_->replicas) return call();
    using Result = decltype(call());
    if constexpr (!std::is_void_v<Result> && requires {
                    requires(std::copy_constructible<std::decay_t<Arguments>> && ...);
                    {
                      this->shared()->forward(std::declval<std::decay_t<const Arguments>>()...)
                    } -> std::convertible_to<Result>;
                  }) {
      return controls_->replicas->template run<T>(arguments...);
    } else {
      throw Error("DataParallel: forward must take copies of its arguments, and return a result");
    }
  }

  /// While the result lives, and if `enabled`, backward only accumulates, and the first backward
  /// after it averages the sum. ZeRO-2 and FSDP have no room for whole gradients, so they reduce
  /// every time, and put off only the average between the copies of hybrid sharding.
  [[nodiscard]] detail::Scoped<bool> no_sync(bool enabled = true) const {
    return {controls_->sync, controls_->sync && !enabled};
  }

  /// False under `no_sync`.
  bool syncs() const { return controls_->sync; }

 protected:
  const std::shared_ptr<detail::StrategyControls>& controls() const { return controls_; }

 private:
  std::shared_ptr<detail::StrategyControls> controls_ =
      std::make_shared<detail::StrategyControls>();
};

}  // namespace dist
}  // namespace shardgrad
