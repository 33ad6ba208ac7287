#pragma once

#include "training/require.h"

namespace samples {

/// The fraction of the targets whose class has the largest logit.
inline sg::training::Metrics accuracy(const sg::Tensor& logits, const sg::Tensor& targets) {
  return {{"test_accuracy", (sg::argmax(logits, -1) == targets).to(sg::float64).mean()}};
}

}  // namespace samples
