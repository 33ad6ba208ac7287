#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "shardgrad/autograd/tensor.h"

namespace shardgrad {

/// Whose kernels compute attention. cuDNN's need a CUDA device and 16-bit tensors, and take neither
/// a mask nor dropout. Their backward is deterministic where cuDNN offers that and the scores would
/// fit in 2 GiB, which it then borrows.
enum class AttentionPath : std::uint8_t {
  automatic,  // what SHARDGRAD_ATTENTION names, if it is set; else cuDNN where it can, or our own
  cudnn,      // throws, with the reason, where cuDNN cannot
  own,
};

struct AttentionOptions {
  /// Broadcasts to [..., queries, keys]. Either bool, true where a key may be seen, or added to the
  /// scores. A query that sees no key gives 0.
  Tensor attn_mask;
  double dropout_p = 0;
  /// Query i sees keys 0 to i. It combines with a mask.
  bool is_causal = false;
  /// By default 1 / sqrt(features).
  std::optional<double> scale;
  /// Lets consecutive query heads share one head of keys and values.
  bool enable_gqa = false;
  AttentionPath path = AttentionPath::automatic;
};

/// softmax(scale query keyᵀ + mask) value, for tensors [..., heads, positions, features]. Memory is
/// linear in the positions, unless the mask needs a gradient.
Tensor scaled_dot_product_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                    const AttentionOptions& options = {});

struct AttentionChoice {
  AttentionPath path = AttentionPath::automatic;  // stays so until the first call
  std::string reason;                             // why it was not cuDNN
};

/// The path of the calling thread's latest attention, which its backward takes too.
AttentionChoice last_attention_choice();

}  // namespace shardgrad
