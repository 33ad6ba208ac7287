#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "shardgrad/autograd/ops/normalization.h"
#include "shardgrad/autograd/ops/products.h"
#include "shardgrad/nn/adaptable.h"
#include "shardgrad/nn/module.h"

// Names, layouts and default initialisation are PyTorch's, so that its weights load.
namespace shardgrad::nn {

/// A fully connected layer: x weightᵀ + bias. Both start uniform within ±1 / sqrt(in_features).
class Linear : public detail::Adaptable {
 public:
  Linear(std::int64_t in_features, std::int64_t out_features, bool bias = true);
  /// Maps [..., in_features] to [..., out_features], and applies `activation` in the same op.
  Tensor forward(const Tensor& x, Activation activation = Activation::none) const;
  std::string extra_repr() const override;

  Tensor& weight;  ///< [out_features, in_features]
  Tensor& bias;    ///< [out_features], or undefined if the layer has no bias
};

/// A table with one learned vector for each index, such as each token of a vocabulary.
class Embedding : public Module {
 public:
  Embedding(std::int64_t num_embeddings, std::int64_t embedding_dim);
  /// Looks up integer indices of any shape. The result has one more dimension, `embedding_dim`.
  Tensor forward(const Tensor& indices) const;
  std::string extra_repr() const override;

  Tensor& weight;  ///< [num_embeddings, embedding_dim], standard normal at first
};

/// (x - mean) / sqrt(variance + eps) * weight + bias, with the mean and the variance taken over the
/// last dimensions, whose sizes are `normalized_shape`.
class LayerNorm : public Module {
 public:
  explicit LayerNorm(const Dims& normalized_shape, double eps = 1e-5,
                     bool elementwise_affine = true, bool bias = true);
  /// The result has the shape of `x`. Under autocast, `output` chooses its dtype.
  Tensor forward(const Tensor& x, NormOutput output = NormOutput::wide) const;
  std::string extra_repr() const override;

  Tensor& weight;  ///< ones at first; undefined without `elementwise_affine`
  Tensor& bias;    ///< zeros at first; undefined without `elementwise_affine` or without `bias`

 private:
  Shape shape_;
  double eps_;
};

/// x / sqrt(mean(x²) + eps) * weight, with the mean taken over the last dimensions, whose sizes are
/// `normalized_shape`. `eps` has the default of `rms_norm`.
class RMSNorm : public Module {
 public:
  explicit RMSNorm(const Dims& normalized_shape, std::optional<double> eps = {},
                   bool elementwise_affine = true);
  /// The result has the shape of `x`. Under autocast, `output` chooses its dtype.
  Tensor forward(const Tensor& x, NormOutput output = NormOutput::wide) const;
  std::string extra_repr() const override;

  Tensor& weight;  ///< ones at first; undefined without `elementwise_affine`

 private:
  Shape shape_;
  std::optional<double> eps_;
};

/// In training, zeroes each element with probability `p`, and divides the others by 1 - p.
class Dropout : public Module {
 public:
  explicit Dropout(double p = 0.5);
  /// After `eval()`, it leaves `x` unchanged.
  Tensor forward(const Tensor& x) const;
  std::string extra_repr() const override;

 private:
  double p_;
};

}  // namespace shardgrad::nn
