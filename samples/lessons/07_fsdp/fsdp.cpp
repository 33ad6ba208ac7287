// The handout is docs/course/07_fsdp.md, and fsdp.h says what each function must do.

#include "fsdp.h"

// BEGIN HELPERS
namespace {

/// A copy, with zeros added until the ranks can divide it.
Tensor padded(const Tensor& whole, int ranks) {
  const Tensor result = sg::zeros({(whole.numel() + ranks - 1) / ranks * ranks});
  result.slice(0, 0, whole.numel()).copy_(whole.detach());
  return result;
}

}  // namespace
// END HELPERS

Tensor take_shard(const Tensor& whole, const ProcessGroup& world) {
  // BEGIN SOLUTION
  return padded(whole, world.size()).view({world.size(), -1})[world.rank()].clone();
  // END SOLUTION
}

Tensor gather(const Tensor& shard, std::int64_t length, const ProcessGroup& world) {
  // BEGIN SOLUTION
  const Tensor joined = sg::empty({shard.numel() * world.size()});
  world.all_gather(joined, shard.detach());
  return joined.slice(0, 0, length);
  // END SOLUTION
}

Tensor scatter_mean(const Tensor& whole, const ProcessGroup& world) {
  // BEGIN SOLUTION
  const Tensor parts = padded(whole, world.size());
  Tensor shard = sg::empty({parts.numel() / world.size()});
  world.reduce_scatter(shard, parts, sg::dist::ReduceOp::avg);
  return shard;
  // END SOLUTION
}

Tensor gather_weights(const Tensor& shard, std::int64_t length, const ProcessGroup& world) {
  // BEGIN SOLUTION
  sg::autograd::Op op("gather_weights", {shard});
  return op.finish(gather(shard, length, world), [world](sg::autograd::Backward& back) {
    back.add_grad(0, scatter_mean(back.grad(), world));
  });
  // END SOLUTION
}

Tensor fsdp_layer(const Layer& layer, const Tensor& shard, std::int64_t length, const Tensor& x,
                  const ProcessGroup& world) {
  // BEGIN SOLUTION
  const Tensor weights = gather_weights(shard, length, world);
  // The saved views share the second gather, which is freed when backward drops the last of them.
  const auto again = std::make_shared<Tensor>();
  const sg::SavedTensorHooks discarding([&](const Tensor& saved) -> std::function<Tensor()> {
    if (!sg::sharding::shares_memory(saved, weights)) return [saved] { return saved; };
    // Only the view's place is kept. Holding the view itself would keep the weights alive.
    const std::int64_t first = saved.data_ptr<float>() - weights.data_ptr<float>();
    return [again, shard, length, world, first, shape = saved.shape()] {
      if (!again->defined()) *again = gather(shard, length, world);
      return again->slice(0, first, first + shape.numel()).view(shape);
    };
  });
  return layer(weights, x);
  // END SOLUTION
}
