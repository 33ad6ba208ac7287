#pragma once

#include "training/require.h"

namespace samples {

/// The share of the targets that have the largest of their logits.
inline sg::training::Metrics accuracy(const sg::Tensor& logits, const sg::Tensor& targets) {
  return {{"test_accuracy", (sg::argmax(logits, -1) == targets).to(sg::float64).mean()}};
}

}  // namespace samples
