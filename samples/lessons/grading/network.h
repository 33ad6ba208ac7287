#pragma once

#include "grading/lesson.h"

namespace course {

/// A small model for the checks to train: linear layers of one width, each followed by tanh.
struct Network : sg::nn::Module {
  Network(std::int64_t depth, std::int64_t width)
      : layers(add<sg::nn::ModuleList<sg::nn::Linear>>("layers", depth, width, width)) {}

  Tensor forward(Tensor x) const {
    for (const auto& layer : *layers) x = sg::tanh(layer(x));
    return x;
  }

  sg::nn::Handle<sg::nn::ModuleList<sg::nn::Linear>> layers;
};

/// The same weights every time, on every rank.
inline sg::nn::Handle<Network> make_network(std::int64_t depth, std::int64_t width) {
  sg::manual_seed(0);
  return sg::nn::make<Network>(depth, width);
}

/// The mean over the samples of the squared distance from a vector of ones.
inline Tensor loss_of(const Tensor& output) {
  return sg::mean(sg::pow(output - 1, 2)) * output.size(-1);
}

}  // namespace course
