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

struct Identity : Module {
  static Tensor forward(const Tensor& x) { return x; }
};
struct ReLU : Module {
  static Tensor forward(const Tensor& x) { return relu(x); }
};
struct SiLU : Module {
  static Tensor forward(const Tensor& x) { return silu(x); }
};
struct Sigmoid : Module {
  static Tensor forward(const Tensor& x) { return sigmoid(x); }
};
struct Tanh : Module {
  static Tensor forward(const Tensor& x) { return tanh(x); }
};

struct GELU : Module {
  explicit GELU(std::string approximate = "none") : approximate(std::move(approximate)) {}
  Tensor forward(const Tensor& x) const { return gelu(x, approximate); }
  std::string extra_repr() const override { return "approximate=" + approximate; }
  std::string approximate;
};

struct LeakyReLU : Module {
  explicit LeakyReLU(double negative_slope = 0.01) : negative_slope(negative_slope) {}
  Tensor forward(const Tensor& x) const { return leaky_relu(x, negative_slope); }
  double negative_slope;
};

struct ELU : Module {
  explicit ELU(double alpha = 1) : alpha(alpha) {}
  Tensor forward(const Tensor& x) const { return elu(x, alpha); }
  double alpha;
};

struct Softplus : Module {
  explicit Softplus(double beta = 1, double threshold = 20) : beta(beta), threshold(threshold) {}
  Tensor forward(const Tensor& x) const { return softplus(x, beta, threshold); }
  double beta;
  double threshold;
};

struct Softmax : Module {
  explicit Softmax(std::int64_t dim) : dim(dim) {}
  Tensor forward(const Tensor& x) const { return softmax(x, dim); }
  std::int64_t dim;
};

struct LogSoftmax : Module {
  explicit LogSoftmax(std::int64_t dim) : dim(dim) {}
  Tensor forward(const Tensor& x) const { return log_softmax(x, dim); }
  std::int64_t dim;
};

struct Flatten : Module {
  explicit Flatten(std::int64_t start_dim = 1, std::int64_t end_dim = -1)
      : start_dim(start_dim), end_dim(end_dim) {}
  Tensor forward(const Tensor& x) const { return x.flatten(start_dim, end_dim); }
  std::int64_t start_dim;
  std::int64_t end_dim;
};

// A loss's weights are buffers too, so that `to` converts them and a state dict has them.

struct CrossEntropyLoss : Module {
  explicit CrossEntropyLoss(const CrossEntropyOptions& options = {}) : options(options) {
    if (options.weight) add_buffer("weight", *options.weight);
  }
  Tensor forward(const Tensor& logits, const Tensor& targets) const {
    return cross_entropy(logits, targets, options);
  }
  CrossEntropyOptions options;
};

struct NLLLoss : Module {
  explicit NLLLoss(const NLLLossOptions& options = {}) : options(options) {
    if (options.weight) add_buffer("weight", *options.weight);
  }
  Tensor forward(const Tensor& log_probabilities, const Tensor& targets) const {
    return nll_loss(log_probabilities, targets, options);
  }
  NLLLossOptions options;
};

struct MSELoss : Module {
  explicit MSELoss(Reduction reduction = Reduction::mean) : reduction(reduction) {}
  Tensor forward(const Tensor& input, const Tensor& target) const {
    return mse_loss(input, target, reduction);
  }
  Reduction reduction;
};

struct BCEWithLogitsLoss : Module {
  explicit BCEWithLogitsLoss(Reduction reduction = Reduction::mean) : reduction(reduction) {}
  explicit BCEWithLogitsLoss(const BCEOptions& options)
      : reduction(options.reduction),
        weight(add_buffer("weight", options.weight.value_or(Tensor()))),
        pos_weight(add_buffer("pos_weight", options.pos_weight.value_or(Tensor()))) {}
  Tensor forward(const Tensor& logits, const Tensor& targets) const {
    return binary_cross_entropy_with_logits(logits, targets, {reduction, weight, pos_weight});
  }
  Reduction reduction;
  Tensor weight;
  Tensor pos_weight;
};

}  // namespace shardgrad::nn
