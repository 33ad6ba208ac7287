#include "shardgrad/nn/key_value_cache.h"

#include "shardgrad/autograd/modes.h"
#include "shardgrad/autograd/ops/attention.h"
#include "shardgrad/autograd/ops/creation.h"
#include "shardgrad/autograd/ops/elementwise.h"
#include "shardgrad/core/check.h"

namespace shardgrad::nn {

using detail::check;

/// Writes `next` after the first `used` positions of `store`, and returns the old and the new
/// positions together. If `next` is one rank's part of the heads, the write marks the store as
/// split in the same way.
static Tensor append(Tensor& store, std::int64_t used, const Tensor& next) {
  const std::int64_t end = used + next.size(2);
  if (store.defined()) {
    check(store.size(0) == next.size(0) && store.size(1) == next.size(1) &&
              store.size(3) == next.size(3),
          "KeyValueCache: it holds {}, which {} does not continue; each layer and each batch of "
          "sequences needs a cache of its own",
          store.slice(2, 0, used).shape(), next.shape());
  }
  if (!store.defined() || end > store.size(2)) {
    // Doubling keeps the copying to a constant cost per position.
    const Tensor larger = empty({next.size(0), next.size(1), 2 * end, next.size(3)},
                                {.dtype = next.dtype(), .device = next.device()});
    if (used > 0) larger.slice(2, 0, used).copy_(store.slice(2, 0, used));
    store = larger;
  }
  store.slice(2, used, end).copy_(next);
  return store.slice(2, 0, end);
}

Tensor KeyValueCache::attend(const Tensor& query, const Tensor& key, const Tensor& value,
                             std::optional<double> scale) {
  check(query.dim() == 4 && key.dim() == 4 && value.dim() == 4 && query.size(2) == key.size(2) &&
            key.size(2) == value.size(2),
        "KeyValueCache: expected [batch, heads, new positions, features], got {}, {} and {}",
        query.shape(), key.shape(), value.shape());
  check(!is_grad_enabled() ||
            !(query.requires_grad() || key.requires_grad() || value.requires_grad()),
        "KeyValueCache: no gradient can reach earlier positions; use it under NoGrad");
  const std::int64_t before = size();
  const std::int64_t added = key.size(2);
  // `is_causal` lines the first query up with the first key, which is right only for an empty
  // cache. Later, several new queries need a shifted mask, and a single one sees every key.
  AttentionOptions options{.is_causal = before == 0, .scale = scale, .enable_gqa = true};
  if (before > 0 && added > 1) {
    options.attn_mask =
        tril(ones({added, before + added}, {.dtype = boolean, .device = key.device()}), before);
  }
  // cuDNN compiles a kernel for each length, which would cost far more than a token.
  if (before > 0) options.path = AttentionPath::own;
  const Tensor keys = append(keys_, before, key);
  Tensor mixed = scaled_dot_product_attention(query, keys, append(values_, before, value), options);
  size_ = before + added;
  return mixed;
}

}  // namespace shardgrad::nn
