#pragma once

#include <cstdint>

#include "training/require.h"

namespace samples {

/// The weights have the same shapes for any number of attention heads, so a checkpoint records that
/// number, and refuses a model with another.
struct Architecture {
  std::int64_t heads = 0;

  sg::StateDict state_dict() const { return {{"heads", sg::tensor(heads)}}; }
  void load_state_dict(const sg::StateDict& state) const {
    const std::int64_t saved =
        state.contains("heads") ? state.at("heads").item<std::int64_t>() : heads;
    require(saved == heads, "its model has {} heads, not {}", saved, heads);
  }
};

}  // namespace samples
