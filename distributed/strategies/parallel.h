#pragma once

#include <concepts>
#include <utility>

#include "shardgrad/nn/module.h"

namespace shardgrad::dist {

/// A model under any strategy, or under none. `DDP`, `FSDP` and `DataParallel` only add
/// constructors, so a variable of this type can hold whichever is chosen at run time. The strategy
/// itself lives in the model, in its hooks and its `call_settings()`. So it lasts as long as the
/// model, and a call through any handle of the model uses it.
template <class T>
class Parallel : public nn::Handle<T> {
 public:
  explicit Parallel(nn::Handle<T> model) : nn::Handle<T>(std::move(model)) {}

  /// Calls the model's `forward`, with its hooks and under its strategy.
  template <class... Arguments>
  auto operator()(Arguments&&... arguments) const {
    return this->template call<(std::copy_constructible<std::decay_t<Arguments>> && ...)>(
        std::forward<Arguments>(arguments)...);
  }

  /// Puts off averaging, for gradient accumulation. While the result lives, and if `enabled`,
  /// backward only adds to this rank's gradients. The first backward after that averages the sum.
  ///
  /// ZeRO-2 and FSDP have no room for whole gradients, so they still reduce in every backward. They
  /// put off only the average between the copies of hybrid sharding.
  [[nodiscard]] detail::Scoped<bool> no_sync(bool enabled = true) const {
    return {settings().sync, syncs() && !enabled};
  }

  /// False under `no_sync`.
  bool syncs() const { return settings().sync; }

 private:
  nn::CallSettings& settings() const { return *(*this)->nn::Module::call_settings(); }
};

}  // namespace shardgrad::dist
