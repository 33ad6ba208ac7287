#pragma once

#include <cstdint>
#include <optional>

#include "shardgrad/autograd/tensor.h"

namespace shardgrad::nn {

/// The keys and values of the positions that one attention layer has seen, so that generating a
/// token need not compute them again. It is for inference, under `NoGrad`.
class KeyValueCache {
 public:
  KeyValueCache() = default;
  /// A cache cannot be copied, because both copies would write to the same memory.
  KeyValueCache(const KeyValueCache&) = delete;
  KeyValueCache& operator=(const KeyValueCache&) = delete;
  KeyValueCache(KeyValueCache&&) = default;
  KeyValueCache& operator=(KeyValueCache&&) = default;
  ~KeyValueCache() = default;

  /// How many positions it holds, which is also the index of the next position.
  std::int64_t size() const { return keys_.defined() ? size_ : 0; }
  /// Forgets every position and frees the memory, ready for new sequences.
  void clear() { *this = {}; }

  /// Keeps the keys and values of the next positions, and returns causal attention over all that it
  /// holds. The tensors are [batch, heads, new positions, features], and query heads may share a
  /// head of keys and values. `scale` is as in `scaled_dot_product_attention`.
  Tensor attend(const Tensor& query, const Tensor& key, const Tensor& value,
                std::optional<double> scale = {});

 private:
  Tensor keys_;  // with room for more positions
  Tensor values_;
  std::int64_t size_ = 0;
};

}  // namespace shardgrad::nn
