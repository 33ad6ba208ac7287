#include "shardgrad/nn/layers.h"

#include <cmath>

#include "shardgrad/autograd/ops/indexing.h"
#include "shardgrad/autograd/ops/normalization.h"
#include "shardgrad/autograd/ops/random.h"
#include "shardgrad/core/check.h"
#include "shardgrad/nn/init.h"

namespace shardgrad::nn {

Linear::Linear(std::int64_t in_features, std::int64_t out_features, bool bias)
    : weight(add_parameter("weight", Shape{out_features, in_features})),
      bias(bias ? add_parameter("bias", Shape{out_features}) : add_parameter("bias", Tensor())) {
  const double bound = in_features > 0 ? 1 / std::sqrt(in_features) : 0;
  for (const Tensor& parameter : parameters()) init::uniform_(parameter, -bound, bound);
}

Tensor Linear::forward(const Tensor& x, Activation activation) const {
  return project(x, weight, bias, activation);
}

std::string Linear::extra_repr() const {
  return fmt::format("in_features={}, out_features={}, bias={}", weight.size(1), weight.size(0),
                     bias.defined());
}

Embedding::Embedding(std::int64_t num_embeddings, std::int64_t embedding_dim)
    : weight(add_parameter("weight", Shape{num_embeddings, embedding_dim})) {
  init::normal_(weight);
}

Tensor Embedding::forward(const Tensor& indices) const { return embedding(indices, weight); }

std::string Embedding::extra_repr() const {
  return fmt::format("{}, {}", weight.size(0), weight.size(1));
}

LayerNorm::LayerNorm(const Dims& normalized_shape, double eps, bool elementwise_affine, bool bias)
    : weight(elementwise_affine ? add_parameter("weight", normalized_shape)
                                : add_parameter("weight", Tensor())),
      bias(elementwise_affine && bias ? add_parameter("bias", normalized_shape)
                                      : add_parameter("bias", Tensor())),
      shape_(normalized_shape),
      eps_(eps) {
  if (elementwise_affine) init::ones_(weight);
}

Tensor LayerNorm::forward(const Tensor& x, NormOutput output) const {
  return layer_norm(x, shape_, weight, bias, eps_, output);
}

std::string LayerNorm::extra_repr() const { return fmt::format("{}, eps={}", shape_, eps_); }

RMSNorm::RMSNorm(const Dims& normalized_shape, std::optional<double> eps, bool elementwise_affine)
    : weight(elementwise_affine ? add_parameter("weight", normalized_shape)
                                : add_parameter("weight", Tensor())),
      shape_(normalized_shape),
      eps_(eps) {
  if (elementwise_affine) init::ones_(weight);
}

Tensor RMSNorm::forward(const Tensor& x, NormOutput output) const {
  return rms_norm(x, shape_, weight, eps_, output);
}

std::string RMSNorm::extra_repr() const { return fmt::format("{}", shape_); }

Dropout::Dropout(double p) : p_(p) {
  detail::check(p >= 0 && p <= 1, "Dropout: the probability must be between 0 and 1, got {}", p);
}

Tensor Dropout::forward(const Tensor& x) const { return dropout(x, p_, training()); }

std::string Dropout::extra_repr() const { return fmt::format("p={}", p_); }

}  // namespace shardgrad::nn
