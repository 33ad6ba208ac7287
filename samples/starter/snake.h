#pragma once

#include <shardgrad/shardgrad.h>

/// x + sin²(x), an activation that suits periodic data. With a backward of its own it saves only
/// `x`, where autograd would save two tensors for the same formula.
inline shardgrad::Tensor snake(const shardgrad::Tensor& x) {
  shardgrad::autograd::Op op("snake", {x});
  op.save({x});
  return op.finish(x + pow(sin(x), 2), [](shardgrad::autograd::Backward& back) {
    back.add_grad(0, back.grad() * (1 + sin(2 * back.saved(0))));
  });
}
