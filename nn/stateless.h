#pragma once

#include <cstdint>
#include <string>
#include <utility>

#include "shardgrad/autograd/ops/activations.h"
#include "shardgrad/autograd/ops/elementwise.h"
#include "shardgrad/autograd/ops/losses.h"
#include "shardgrad/autograd/ops/normalization.h"
#include "shardgrad/nn/module.h"

// Ops without parameters, as modules: for `Sequential`, and to hang hooks on.
namespace shardgrad::nn {

/// A placeholder for a layer that is left out.
struct Identity : Module {
  /// Returns `x` itself, without a copy.
  static Tensor forward(const Tensor& x) { return x; }
};
/// The rectified linear unit, `relu`.
struct ReLU : Module {
  /// max(x, 0) for each element.
  static Tensor forward(const Tensor& x) { return relu(x); }
};
/// The sigmoid linear unit, `silu`, also called swish.
struct SiLU : Module {
  /// x sigmoid(x) for each element.
  static Tensor forward(const Tensor& x) { return silu(x); }
};
/// The logistic function, whose results lie between 0 and 1.
struct Sigmoid : Module {
  /// 1 / (1 + exp(-x)) for each element.
  static Tensor forward(const Tensor& x) { return sigmoid(x); }
};
/// The hyperbolic tangent, whose results lie between -1 and 1.
struct Tanh : Module {
  /// 2 sigmoid(2x) - 1 for each element.
  static Tensor forward(const Tensor& x) { return tanh(x); }
};

/// The Gaussian error linear unit, `gelu`.
struct GELU : Module {
  explicit GELU(std::string approximate = "none") : approximate(std::move(approximate)) {}
  /// x Φ(x) for each element, where Φ is the standard normal distribution function.
  Tensor forward(const Tensor& x) const { return gelu(x, approximate); }
  std::string extra_repr() const override { return "approximate=" + approximate; }
  std::string approximate;  ///< "none", or "tanh" for the approximation that GPT-2 uses
};

/// A ReLU that still passes a gradient for negative inputs.
struct LeakyReLU : Module {
  explicit LeakyReLU(double negative_slope = 0.01) : negative_slope(negative_slope) {}
  /// x where that is positive, and `negative_slope * x` elsewhere.
  Tensor forward(const Tensor& x) const { return leaky_relu(x, negative_slope); }
  double negative_slope;  ///< the gradient for negative inputs
};

/// The exponential linear unit, `elu`.
struct ELU : Module {
  explicit ELU(double alpha = 1) : alpha(alpha) {}
  /// x where that is positive, and alpha (exp(x) - 1) elsewhere.
  Tensor forward(const Tensor& x) const { return elu(x, alpha); }
  double alpha;  ///< very negative inputs approach -alpha
};

/// A smooth approximation of ReLU.
struct Softplus : Module {
  explicit Softplus(double beta = 1, double threshold = 20) : beta(beta), threshold(threshold) {}
  /// log(1 + exp(beta x)) / beta for each element.
  Tensor forward(const Tensor& x) const { return softplus(x, beta, threshold); }
  double beta;       ///< the larger, the closer to ReLU
  double threshold;  ///< where beta x is above this, the result is x itself
};

/// Turns scores into probabilities.
struct Softmax : Module {
  explicit Softmax(std::int64_t dim) : dim(dim) {}
  /// exp(x) / sum(exp(x)), in the shape of `x`.
  Tensor forward(const Tensor& x) const { return softmax(x, dim); }
  std::int64_t dim;  ///< the dimension along which the results add up to 1
};

/// Turns scores into log-probabilities, more accurately than the logarithm of a `Softmax`.
struct LogSoftmax : Module {
  explicit LogSoftmax(std::int64_t dim) : dim(dim) {}
  /// x - log(sum(exp(x))), in the shape of `x`.
  Tensor forward(const Tensor& x) const { return log_softmax(x, dim); }
  std::int64_t dim;  ///< the dimension that is summed over
};

/// Merges neighbouring dimensions into one: by default, all but the batch.
struct Flatten : Module {
  explicit Flatten(std::int64_t start_dim = 1, std::int64_t end_dim = -1)
      : start_dim(start_dim), end_dim(end_dim) {}
  /// A view of `x` if its strides allow one, and otherwise a copy.
  Tensor forward(const Tensor& x) const { return x.flatten(start_dim, end_dim); }
  std::int64_t start_dim;  ///< the first dimension that is merged
  std::int64_t end_dim;    ///< the last one, inclusive; -1 is the tensor's last
};

// A loss registers its weights as buffers, so that `to` converts them and a state dict has them.

/// The loss for choosing one class among several, from unnormalised scores.
struct CrossEntropyLoss : Module {
  explicit CrossEntropyLoss(const CrossEntropyOptions& options = {}) : options(options) {
    if (options.weight) add_buffer("weight", *options.weight);
  }
  /// -log(softmax(logits)[target]), with the shapes and the reduction of `cross_entropy`.
  Tensor forward(const Tensor& logits, const Tensor& targets) const {
    return cross_entropy(logits, targets, options);
  }
  CrossEntropyOptions options;  ///< its class weights are also the buffer "weight"
};

/// The negative log-likelihood, for a model that ends in `LogSoftmax`.
struct NLLLoss : Module {
  explicit NLLLoss(const NLLLossOptions& options = {}) : options(options) {
    if (options.weight) add_buffer("weight", *options.weight);
  }
  /// -log_probabilities[target], with the shapes and the reduction of `nll_loss`.
  Tensor forward(const Tensor& log_probabilities, const Tensor& targets) const {
    return nll_loss(log_probabilities, targets, options);
  }
  NLLLossOptions options;  ///< its class weights are also the buffer "weight"
};

/// The mean squared error, for regression.
struct MSELoss : Module {
  explicit MSELoss(Reduction reduction = Reduction::mean) : reduction(reduction) {}
  /// (input - target)² for each element, combined as `reduction` says.
  Tensor forward(const Tensor& input, const Tensor& target) const {
    return mse_loss(input, target, reduction);
  }
  Reduction reduction;  ///< whether the elements' losses are averaged, summed or kept
};

/// Binary cross-entropy, for independent yes-or-no answers. It applies the sigmoid itself.
struct BCEWithLogitsLoss : Module {
  explicit BCEWithLogitsLoss(Reduction reduction = Reduction::mean) : reduction(reduction) {}
  explicit BCEWithLogitsLoss(const BCEOptions& options)
      : reduction(options.reduction),
        weight(add_buffer("weight", options.weight.value_or(Tensor()))),
        pos_weight(add_buffer("pos_weight", options.pos_weight.value_or(Tensor()))) {}
  /// -(t log(p) + (1 - t) log(1 - p)) for each target t, where p is the sigmoid of its logit.
  Tensor forward(const Tensor& logits, const Tensor& targets) const {
    return binary_cross_entropy_with_logits(logits, targets, {reduction, weight, pos_weight});
  }
  Reduction reduction;  ///< whether the elements' losses are averaged, summed or kept
  Tensor weight;        ///< if defined, multiplies each element's loss
  Tensor pos_weight;    ///< if defined, multiplies the term t log(p)
};

}  // namespace shardgrad::nn
