#pragma once

#include "training/require.h"

namespace samples {

/// A multilayer perceptron for 28×28 images: two hidden layers of 256 features, with ReLU.
struct Mlp : sg::nn::Module {
  static constexpr std::int64_t features = 784;
  static constexpr std::int64_t classes = 10;

  explicit Mlp(bool recompute = false) : recompute(recompute) {}

  sg::Tensor forward(const sg::Tensor& x) const {
    return recompute ? sg::checkpoint(layers, x) : layers(x);
  }
  sg::Tensor forward(const sg::Tensor& x, const sg::Tensor& labels) const {
    return sg::cross_entropy(forward(x), labels);
  }

  bool recompute;
  sg::nn::Handle<sg::nn::Sequential> layers = add<sg::nn::Sequential>(
      "layers", sg::nn::make<sg::nn::Linear>(features, 256), sg::nn::make<sg::nn::ReLU>(),
      sg::nn::make<sg::nn::Linear>(256, 256), sg::nn::make<sg::nn::ReLU>(),
      sg::nn::make<sg::nn::Linear>(256, classes));
};

}  // namespace samples
