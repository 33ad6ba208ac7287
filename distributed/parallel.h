#pragma once

#include <memory>
#include <optional>
#include <utility>

#include "shardgrad/autograd/modes.h"
#include "shardgrad/nn/module.h"

namespace shardgrad {
namespace detail {

/// What the training loop can change or needs to know about the strategy on a model.
struct StrategyControls {
  bool sync = true;
  std::optional<DType> autocast;
};

}  // namespace detail

namespace dist {

/// A model under any strategy, or under none. `DDP` and `FSDP` only add constructors, so a variable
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
    return nn::Handle<T>::operator()(std::forward<Arguments>(arguments)...);
  }

  /// While the result lives, and if `enabled`, DDP's backward only accumulates; the first backward
  /// after it averages the sum. FSDP has no room for whole gradients, and reduces every time.
  [[nodiscard]] detail::Scoped<bool> no_sync(bool enabled = true) const {
    return {controls_->sync, controls_->sync && !enabled};
  }

 protected:
  const std::shared_ptr<detail::StrategyControls>& controls() const { return controls_; }

 private:
  std::shared_ptr<detail::StrategyControls> controls_ =
      std::make_shared<detail::StrategyControls>();
};

}  // namespace dist
}  // namespace shardgrad
