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

class Linear : public detail::Adaptable {
 public:
  Linear(std::int64_t in_features, std::int64_t out_features, bool bias = true);
  Tensor forward(const Tensor& x, Activation activation = Activation::none) const;
  std::string extra_repr() const override;

  Tensor& weight;  ///< [out_features, in_features]
  Tensor& bias;
};

class Embedding : public Module {
 public:
  Embedding(std::int64_t num_embeddings, std::int64_t embedding_dim);
  Tensor forward(const Tensor& indices) const;
  std::string extra_repr() const override;

  Tensor& weight;
};

class LayerNorm : public Module {
 public:
  explicit LayerNorm(const Dims& normalized_shape, double eps = 1e-5,
                     bool elementwise_affine = true, bool bias = true);
  Tensor forward(const Tensor& x, NormOutput output = NormOutput::wide) const;
  std::string extra_repr() const override;

  Tensor& weight;
  Tensor& bias;

 private:
  Shape shape_;
  double eps_;
};

class RMSNorm : public Module {
 public:
  explicit RMSNorm(const Dims& normalized_shape, std::optional<double> eps = {},
                   bool elementwise_affine = true);
  Tensor forward(const Tensor& x, NormOutput output = NormOutput::wide) const;
  std::string extra_repr() const override;

  Tensor& weight;

 private:
  Shape shape_;
  std::optional<double> eps_;
};

class Dropout : public Module {
 public:
  explicit Dropout(double p = 0.5);
  Tensor forward(const Tensor& x) const;
  std::string extra_repr() const override;

 private:
  double p_;
};

}  // namespace shardgrad::nn
