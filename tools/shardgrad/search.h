#pragma once

#include "estimates.h"

namespace tools {

/// A layout, as the flags of `train_gpt`.
struct Choice {
  std::string flags;
  Estimate cost;
  bool fits;
};

/// The fastest layout for the setup's ranks, model and batch that fits in `memory`, or else the
/// layout that needs the least memory. The setup's own splitting, accumulation and recomputing are
/// ignored.
Choice fastest_layout(Setup setup, double memory);

}  // namespace tools
