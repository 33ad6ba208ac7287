#pragma once

#include <cstdint>
#include <optional>

#include "shardgrad/autograd/tensor.h"

namespace shardgrad {

enum class Reduction : std::uint8_t { none, mean, sum };

struct CrossEntropyOptions {
  std::int64_t ignore_index = -100;
  Reduction reduction = Reduction::mean;
  double label_smoothing = 0;
  /// One factor for each class. A mean over class indices then divides by the sum of their weights.
  std::optional<Tensor> weight;
  /// For `linear_cross_entropy`, the most targets whose logits exist at once. 0 lets it choose.
  std::int64_t chunk_size = 0;
};

struct NLLLossOptions {
  std::int64_t ignore_index = -100;
  Reduction reduction = Reduction::mean;
  std::optional<Tensor> weight;
};

/// Both weights broadcast to the logits.
struct BCEOptions {
  Reduction reduction = Reduction::mean;
  /// Multiplies each element's loss.
  std::optional<Tensor> weight;
  /// Multiplies only the part of it that the positive class brings.
  std::optional<Tensor> pos_weight;
};

/// `logits` are [classes], [batch, classes] or [batch, classes, ...]. `targets` are class indices,
/// without that dimension, or probabilities, with it. The mean is over the targets that are not
/// ignored; if there are none it is 0, where PyTorch gives NaN.
Tensor cross_entropy(const Tensor& logits, const Tensor& targets, CrossEntropyOptions options = {});
/// `cross_entropy` of the logits `linear(x, weight, bias)`, for `x` [..., features] and targets
/// that are class indices. Large logits never exist whole: it works on a chunk of the targets at a
/// time. `Reduction::none` then costs a fourth product where the weight trains, so prefer a sum.
/// On the CPU it computes no logits for ignored targets.
Tensor linear_cross_entropy(const Tensor& x, const Tensor& weight, const Tensor& targets,
                            const Tensor& bias = {}, CrossEntropyOptions options = {});

Tensor mse_loss(const Tensor& input, const Tensor& target, Reduction reduction = Reduction::mean);
Tensor binary_cross_entropy_with_logits(const Tensor& logits, const Tensor& targets,
                                        Reduction reduction = Reduction::mean);
Tensor binary_cross_entropy_with_logits(const Tensor& logits, const Tensor& targets,
                                        const BCEOptions& options);

namespace ops {

/// `cross_entropy` with class indices, for inputs that have been through `log_softmax`.
Tensor nll_loss(const Tensor& log_probabilities, const Tensor& targets,
                const NLLLossOptions& options = {});

}  // namespace ops
using namespace ops;
}  // namespace shardgrad
