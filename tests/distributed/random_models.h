#pragma once

#include <functional>
#include <random>
#include <string>
#include <vector>

#include "support/checks.h"

// Small language models that are drawn at random from the library's ops, as users might write them.
namespace random_models {

inline constexpr std::int64_t vocabulary = 7;
inline constexpr std::int64_t positions = 3;
inline constexpr std::int64_t width = 6;
inline constexpr std::int64_t hidden = 12;

class Dice {
 public:
  explicit Dice(unsigned seed) : engine_(seed) {}

  /// From 0 to `limit` - 1. The standard's distributions differ between libraries.
  int below(std::size_t limit) { return static_cast<int>(engine_() % limit); }
  bool one_in(int chances) { return below(chances) == 0; }

 private:
  std::mt19937 engine_;
};

struct Block;

/// A piece of a block. It gets the block's input `x`, and the hidden features `h` so far.
struct Step {
  std::string text;
  sg::Tensor (*run)(const Block& m, const sg::Tensor& x, const sg::Tensor& h);
  /// Whether it leaves the hidden features to elementwise ops, norms and products.
  bool plain = true;
};

/// A step into the hidden features, a few on them, and one out of them.
struct Block : sg::nn::Module {
  Block(Dice& dice, int degree, bool only_plain, sg::nn::Handle<sg::nn::Dropout> shared);
  sg::Tensor forward(const sg::Tensor& x) const;

  std::vector<Step> steps;
  std::int64_t head;
  sg::nn::Handle<sg::nn::Dropout> drop;
  sg::Tensor& scale = add_parameter("scale", sg::Shape{});
  sg::Tensor& gain = add_parameter("gain", sg::Shape{hidden});
  sg::Tensor& head_gain = add_parameter("head_gain", sg::Shape{head});
  sg::Tensor& mask = add_buffer("mask", sg::triu(sg::ones({hidden, width}), -8));
  sg::nn::Handle<sg::nn::Linear> up = add<sg::nn::Linear>("up", width, hidden);
  sg::nn::Handle<sg::nn::Linear> gate = add<sg::nn::Linear>("gate", width, hidden);
  sg::nn::Handle<sg::nn::Linear> mix = add<sg::nn::Linear>("mix", hidden, hidden);
  sg::nn::Handle<sg::nn::Linear> down = add<sg::nn::Linear>("down", hidden, width);
  sg::nn::Handle<sg::nn::MultiheadAttention> attention =
      add<sg::nn::MultiheadAttention>("attention", width, width, 0.1);
};

struct Model : sg::nn::Module {
  /// The tensor-parallel `degree` divides the heads, and half of the blocks have just that many.
  /// Blocks share parameters only if they may: pipeline stages in the middle cannot.
  Model(unsigned seed, int degree, bool blocks_may_share);
  sg::Tensor forward(const sg::dist::Stage& stage, sg::Tensor x, const sg::Tensor& targets) const;

  bool plain() const;
  std::string text() const;

  sg::dist::TensorPlan tensor_plan;
  bool recompute;
  sg::Recompute policy = sg::Recompute::full;
  int loss;
  sg::nn::Handle<sg::nn::Embedding> tokens = add<sg::nn::Embedding>("tokens", vocabulary, width);
  sg::nn::Handle<sg::nn::Dropout> drop = add<sg::nn::Dropout>("drop", 0.2);
  sg::nn::Handle<sg::nn::ModuleList<Block>> blocks = add<sg::nn::ModuleList<Block>>("blocks");
  sg::nn::Handle<sg::nn::Linear> head = add<sg::nn::Linear>("head", width, vocabulary);
};

}  // namespace random_models
