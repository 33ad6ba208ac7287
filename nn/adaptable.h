#pragma once

#include <optional>
#include <string>

#include "shardgrad/autograd/ops/products.h"
#include "shardgrad/nn/module.h"

namespace shardgrad::detail {

/// A layer that multiplies by a weight, to which `nn::add_lora` can attach a low-rank update.
class Adaptable : public nn::Module {
 private:
  friend struct AdapterAccess;

  struct LowRank {
    Tensor& a;  // `a` and `b` are undefined once they have been merged into the weight
    Tensor& b;
    double scale = 0;
    double dropout = 0;
  };
  std::optional<LowRank> low_rank_;

 protected:
  /// `linear`, with the update if there is one. Given `third`, only that third of the outputs is
  /// computed, as a packed projection needs for one of query, key and value.
  Tensor project(const Tensor& x, const Tensor& weight, const Tensor& bias,
                 Activation activation = Activation::none, std::optional<int> third = {}) const;
};

}  // namespace shardgrad::detail
