#pragma once

#include "training/require.h"

namespace samples {

/// For 28×28 images: two convolution blocks of 16 and 32 channels, and a hidden layer of 64.
struct Cnn : sg::nn::Module {
  static constexpr std::int64_t side = 28;
  static constexpr std::int64_t features = side * side;
  static constexpr std::int64_t classes = 10;

  enum class Norm : std::uint8_t { batch, group };

  explicit Cnn(Norm norm = Norm::batch, bool recompute = false)
      : recompute(recompute), blocks(add<sg::nn::Sequential>("blocks")) {
    blocks->append(block(1, 16, norm));
    blocks->append(block(16, 32, norm));
  }

  /// A convolution, pooling that halves the height and the width, a norm and ReLU. Pooling before
  /// the norm and ReLU leaves them a quarter of the work.
  static sg::nn::Handle<sg::nn::Sequential> block(std::int64_t in_channels, std::int64_t channels,
                                                  Norm norm) {
    using sg::nn::make;
    auto layers = make<sg::nn::Sequential>(
        make<sg::nn::Conv2d>(in_channels, channels, 3, sg::Conv2dOptions{.padding = 1},
                             /*bias=*/false),
        make<sg::nn::MaxPool2d>(2));
    if (norm == Norm::batch) {
      layers->append(make<sg::nn::BatchNorm2d>(channels));
    } else {
      layers->append(make<sg::nn::GroupNorm>(4, channels));
    }
    layers->append(make<sg::nn::ReLU>());
    return layers;
  }

  /// Takes one row of 784 pixels for each image, and returns the logits.
  sg::Tensor forward(const sg::Tensor& pixels) const {
    const sg::Tensor images = pixels.reshape({pixels.size(0), 1, side, side});
    const sg::Tensor maps = recompute ? sg::checkpoint(blocks, images) : blocks(images);
    return head(hidden(maps.flatten(1), sg::Activation::relu));
  }
  sg::Tensor forward(const sg::Tensor& pixels, const sg::Tensor& labels) const {
    return sg::cross_entropy(forward(pixels), labels);
  }

  bool recompute;
  sg::nn::Handle<sg::nn::Sequential> blocks;
  sg::nn::Handle<sg::nn::Linear> hidden = add<sg::nn::Linear>("hidden", 32 * 7 * 7, 64);
  sg::nn::Handle<sg::nn::Linear> head = add<sg::nn::Linear>("head", 64, classes);
};

}  // namespace samples
