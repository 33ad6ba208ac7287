#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "shardgrad/autograd/tensor.h"

namespace shardgrad {

/// Which kernels compute attention. cuDNN's need a CUDA device and 16-bit tensors, and take neither
/// a mask nor dropout. Their backward is deterministic if cuDNN offers that and the scores would
/// fit in 2 GiB; it then takes that much temporary memory.
enum class AttentionPath : std::uint8_t {
  /// What `SHARDGRAD_ATTENTION` names, if it is set; else cuDNN where possible, and else `own`.
  automatic,
  /// cuDNN's kernels. Attention throws, with the reason, where they cannot be used.
  cudnn,
  /// The library's own kernels, which run on every device.
  own,
};

/// The options of `scaled_dot_product_attention`.
struct AttentionOptions {
  /// An optional mask that broadcasts to [..., queries, keys]. A bool mask is true where a key may
  /// be seen, and a floating-point one is added to the scores. A query that sees no key gives 0.
  Tensor attn_mask;
  /// The probability of dropping each attention weight. Pass 0 when evaluating.
  double dropout_p = 0;
  /// Query i sees keys 0 to i. It combines with a mask.
  bool is_causal = false;
  /// Multiplies the scores. By default 1 / sqrt(features).
  std::optional<double> scale;
  /// Lets consecutive query heads share one head of keys and values.
  bool enable_gqa = false;
  /// Which kernels to use.
  AttentionPath path = AttentionPath::automatic;
};

/// softmax(scale query keyᵀ + mask) value, for tensors [..., heads, positions, features]. Memory is
/// linear in the positions, unless the mask needs a gradient.
Tensor scaled_dot_product_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                    const AttentionOptions& options = {});

/// Which kernels an attention used, and why.
struct AttentionChoice {
  /// `cudnn` or `own`; `automatic` only before the thread's first attention.
  AttentionPath path = AttentionPath::automatic;
  /// Why cuDNN was not used; empty if it was.
  std::string reason;
};

/// The path of the calling thread's latest attention, which its backward takes too.
AttentionChoice last_attention_choice();

}  // namespace shardgrad
