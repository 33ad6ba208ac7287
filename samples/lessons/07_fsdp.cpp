// An all-reduce is a reduce-scatter and then an all-gather. ZeRO updates between the two, so a rank
// needs optimizer state only for its shard. FSDP also puts off the gather until a layer is used.

#include "lesson.h"

// Exercise: the whole from everyone's shard.
Tensor gather(const Tensor& shard, const ProcessGroup& world) {
  Tensor whole = sg::empty({shard.numel() * world.size()});
  world.all_gather(whole, shard.detach());
  return whole;
}

// Exercise: this rank's shard of the average.
Tensor scatter(const Tensor& whole, const ProcessGroup& world) {
  Tensor shard = sg::empty({whole.numel() / world.size()});
  world.reduce_scatter(shard, whole, sg::dist::ReduceOp::avg);
  return shard;
}

/// A layer whose weight and bias lie side by side.
Tensor layer(const Tensor& flat, const Tensor& x) {
  const Tensors parts = flat.split(width * width);
  return sg::tanh(sg::linear(x, parts[0].view({width, width}), parts[1]));
}

// Exercise: a gather whose backward scatters the gradient at once.
Tensor gather_weights(const Tensor& shard, const ProcessGroup& world) {
  sg::autograd::Op op("gather", {shard});
  return op.finish(gather(shard, world), [world](sg::autograd::Backward& back) {
    back.add_grad(0, scatter(back.grad(), world));
  });
}

/// ZeRO-2. The layer saves the gathered weights, so they stay until its backward.
Tensor zero_layer(const Tensor& shard, const Tensor& x, const ProcessGroup& world) {
  return layer(gather_weights(shard, world), x);
}

// Exercise: FSDP. Whatever is a view of the gathered weights is not saved, but gathered again.
Tensor fsdp_layer(const Tensor& shard, const Tensor& x, const ProcessGroup& world) {
  const Tensor flat = gather_weights(shard, world);
  const sg::SavedTensorHooks discarding([&](const Tensor& saved) -> std::function<Tensor()> {
    if (!sg::sharding::shares_memory(saved, flat) || !saved.is_contiguous())
      return [saved] { return saved; };
    // Only the view's place is kept. Holding the view itself would keep the weights alive.
    const std::int64_t first = saved.data_ptr<float>() - flat.data_ptr<float>();
    return [shard, world, first, shape = saved.shape()] {
      return gather(shard, world).slice(0, first, first + shape.numel()).view(shape);
    };
  });
  return layer(flat, x);
}

Tensor own_batch(const ProcessGroup& world) {
  return make_batch(8).chunk(world.size())[world.rank()];
}

/// Two steps. Returns the first layer's weight, and what was held between forward and backward.
std::pair<Tensor, std::int64_t> train(const char* name, decltype(zero_layer) sharded_layer,
                                      const ProcessGroup& world) {
  const std::int64_t held_before = sg::memory_stats().live_bytes;
  Tensors shards;
  for (const auto network = make_network(); const auto& own : *network->layers) {
    const Tensor flat = sg::cat({own->weight.flatten(), own->bias}).detach();
    shards.push_back(flat.chunk(world.size())[world.rank()].clone().requires_grad_());
  }
  sg::optim::Adam optimizer(shards);
  const std::int64_t sent_before = world.stats().bytes_sent;
  std::int64_t held = 0;
  for (int step = 0; step < 2; ++step) {
    optimizer.zero_grad();
    Tensor x = own_batch(world);
    for (const Tensor& shard : shards) x = sharded_layer(shard, x, world);
    held = sg::memory_stats().live_bytes - held_before;
    loss_of(x).backward();
    optimizer.step();
  }
  if (world.rank() == 0)
    fmt::print("{:8}holds {:4.0f} kB after forward, sends {:4.0f} kB a step\n", name,
               kilobytes(held), kilobytes(world.stats().bytes_sent - sent_before) / 2);
  return {gather(shards[0], world).slice(0, 0, width * width).view({width, width}), held};
}

int main() {
  return grade(4, [](ProcessGroup& world) {
    const auto [zero_weight, zero_held] = train("ZeRO-2", zero_layer, world);
    const auto [fsdp_weight, fsdp_held] = train("FSDP", fsdp_layer, world);
    expect(fsdp_held < zero_held * 2 / 3, "FSDP discards the gathered weights");

    const sg::dist::FSDP library(make_network(), world);
    sg::optim::Adam optimizer(library.parameters());
    for (int step = 0; step < 2; ++step) {
      optimizer.zero_grad();
      loss_of(library(own_batch(world))).backward();
      optimizer.step();
    }
    const Tensor expected = library.parameters()[0].full_tensor();
    expect_close(zero_weight, expected, "ZeRO's weight");
    expect_close(fsdp_weight, expected, "FSDP's weight");
  });
}
