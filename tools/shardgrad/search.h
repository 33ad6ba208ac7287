#pragma once

#include "estimates.h"

namespace tools {

/// A layout, as the flags of `train_gpt`.
struct Choice {
  std::string flags;
  Estimate cost;
  bool fits;
};

/// The fastest way for the setup's ranks to train its model on its batch within `memory`, or else
/// the one that needs least. The setup's own splitting, accumulation and recomputing are ignored.
Choice fastest_layout(Setup setup, double memory);

}  // namespace tools
