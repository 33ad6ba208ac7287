#pragma once

#include <cstdint>

#include "shardgrad/autograd/ops/activations.h"
#include "shardgrad/nn/layers.h"

namespace shardgrad::nn {

/// SwiGLU, the feed-forward network of Llama and Qwen, with the names that transformers gives it.
/// A tensor plan splits `gate_proj` and `up_proj` by columns, and `down_proj` by rows.
class GatedMLP : public Module {
 public:
  GatedMLP(std::int64_t features, std::int64_t hidden, bool bias = false)
      : gate_proj(add<Linear>("gate_proj", features, hidden, bias)),
        up_proj(add<Linear>("up_proj", features, hidden, bias)),
        down_proj(add<Linear>("down_proj", hidden, features, bias)) {}

  /// `down_proj(silu(gate_proj(x)) * up_proj(x))`, for `x` [..., features].
  Tensor forward(const Tensor& x) const {
    const Tensor gate = gate_proj(x);
    return down_proj(swiglu(gate, up_proj(x)));
  }

  Handle<Linear> gate_proj;  ///< from `features` to `hidden`; its result goes through SiLU
  Handle<Linear> up_proj;    ///< from `features` to `hidden`
  Handle<Linear> down_proj;  ///< from `hidden` back to `features`
};

}  // namespace shardgrad::nn
