#pragma once

#include <cstdint>
#include <optional>

#include "shardgrad/autograd/tensor.h"

namespace shardgrad {

/// How a loss function combines the losses of its targets.
enum class Reduction : std::uint8_t {
  none,  ///< Returns a loss for each target.
  mean,  ///< Returns their mean.
  sum    ///< Returns their sum.
};

/// The options of `cross_entropy` and `linear_cross_entropy`.
struct CrossEntropyOptions {
  /// A target with this class index has no loss and no gradient, and does not count in a mean.
  std::int64_t ignore_index = -100;
  /// How the targets' losses are combined.
  Reduction reduction = Reduction::mean;
  /// The share of each target's probability, from 0 to 1, that is spread evenly over all classes.
  double label_smoothing = 0;
  /// One factor for each class. A mean over class indices then divides by the sum of their weights.
  std::optional<Tensor> weight;
  /// For `linear_cross_entropy`, the most targets whose logits exist at once. 0 lets it choose.
  std::int64_t chunk_size = 0;
};

/// The options of `nll_loss`.
struct NLLLossOptions {
  /// A target with this class index has no loss and no gradient, and does not count in a mean.
  std::int64_t ignore_index = -100;
  /// How the targets' losses are combined.
  Reduction reduction = Reduction::mean;
  /// One factor for each class. A mean then divides by the sum of the targets' weights.
  std::optional<Tensor> weight;
};

/// The options of `binary_cross_entropy_with_logits`. Both weights broadcast to the logits.
struct BCEOptions {
  /// How the elements' losses are combined.
  Reduction reduction = Reduction::mean;
  /// Multiplies each element's loss.
  std::optional<Tensor> weight;
  /// Multiplies only the positive class's term of the loss, -y log(sigmoid(x)).
  std::optional<Tensor> pos_weight;
};

/// The negative log-probability that the softmax of `logits` gives to the targets. `logits` are
/// [classes], [batch, classes] or [batch, classes, ...]. `targets` are class indices, without the
/// dimension of classes, or probabilities, with it. The mean is over the targets that are not
/// ignored; if there are none it is 0, where PyTorch gives NaN.
Tensor cross_entropy(const Tensor& logits, const Tensor& targets, CrossEntropyOptions options = {});
/// `cross_entropy` of the logits `linear(x, weight, bias)`, for `x` [..., features] and targets
/// that are class indices. Large logits never exist whole: it works on a chunk of the targets at a
/// time. With `Reduction::none` and a weight that trains, backward must compute each chunk's logits
/// again, so prefer a sum or a mean. On the CPU it computes no logits for ignored targets.
Tensor linear_cross_entropy(const Tensor& x, const Tensor& weight, const Tensor& targets,
                            const Tensor& bias = {}, CrossEntropyOptions options = {});

/// The squared differences of two tensors of one shape, by default averaged.
Tensor mse_loss(const Tensor& input, const Tensor& target, Reduction reduction = Reduction::mean);
/// -y log(sigmoid(x)) - (1 - y) log(1 - sigmoid(x)) for logits x and targets y of one shape,
/// computed so that large logits do not overflow.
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
