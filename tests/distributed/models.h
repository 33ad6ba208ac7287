#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "support/checks.h"

namespace support {

inline void on_ranks(int ranks, const std::function<void(sg::dist::ProcessGroup&)>& body,
                     double timeout = 60) {
  sg::dist::spawn(body, {.ranks = ranks, .threads = 1, .timeout_seconds = timeout});
}

struct Block : sg::nn::Module {
  explicit Block(std::int64_t width) : layer(add<sg::nn::Linear>("layer", width, width)) {}
  sg::Tensor forward(const sg::Tensor& x) const { return x + sg::tanh(layer(x)); }

  sg::nn::Handle<sg::nn::Linear> layer;
};

/// A scale of the model's own, and then blocks in the order of `route`.
struct Stack : sg::nn::Module {
  Stack(std::int64_t count, std::int64_t width)
      : scale(add_parameter("scale", sg::Shape{width})),
        blocks(add<sg::nn::ModuleList<Block>>("blocks", count, width)) {
    sg::nn::init::uniform_(scale, 0.5, 1.5);
    for (std::int64_t i = 0; i < count; ++i) route.push_back(i);
  }
  sg::Tensor forward(const sg::Tensor& input) const {
    sg::Tensor x = input * scale;
    for (const std::int64_t i : route)
      x = recompute ? sg::checkpoint((*blocks)[i], x) : (*blocks)[i](x);
    return x;
  }

  sg::Tensor& scale;
  sg::nn::Handle<sg::nn::ModuleList<Block>> blocks;
  std::vector<std::int64_t> route;
  bool recompute = false;
};

/// The same weights in every call, on every rank.
inline sg::nn::Handle<Stack> make_stack(std::int64_t blocks, std::int64_t width) {
  sg::manual_seed(1);
  return sg::nn::make<Stack>(blocks, width);
}

/// Two samples that differ from rank to rank.
inline sg::Tensor input_of(int rank, std::int64_t width) {
  return sg::sin(sg::arange(2 * width).view({2, width}) + 7 * rank);
}

/// What one SGD step at rate 1 makes of the weights. It shows gradients however they are sharded.
inline sg::StateDict after_a_step(const sg::nn::Module& model) {
  sg::optim::SGD(model.parameters(), {.lr = 1}).step();
  return model.state_dict();
}

inline void expect_same_state(const sg::StateDict& actual, const sg::StateDict& expected,
                              double tolerance = 1e-5) {
  ASSERT_EQ(actual.size(), expected.size());
  for (const auto& [name, tensor] : expected)
    EXPECT_TRUE(close(actual.at(name), tensor, tolerance)) << name;
}

}  // namespace support
