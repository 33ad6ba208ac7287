#pragma once

#include <cstdint>
#include <string>
#include <utility>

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

struct CrossEntropyLoss : Module {
  explicit CrossEntropyLoss(CrossEntropyOptions options = {}) : options(options) {}
  Tensor forward(const Tensor& logits, const Tensor& targets) const {
    return cross_entropy(logits, targets, options);
  }
  CrossEntropyOptions options;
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
  Tensor forward(const Tensor& logits, const Tensor& targets) const {
    return binary_cross_entropy_with_logits(logits, targets, reduction);
  }
  Reduction reduction;
};

}  // namespace shardgrad::nn
