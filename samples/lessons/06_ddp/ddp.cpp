// The handout is docs/course/06_ddp.md, and ddp.h says what each function must do.

#include "ddp.h"

#include <memory>

// BEGIN HELPERS
namespace {

/// What the hooks of one bucket share.
struct SharedBucket {
  Tensor flat;
  std::size_t ready = 0;
  sg::dist::Work averaging;
};

}  // namespace
// END HELPERS

void average_each(const Tensors& parameters, const ProcessGroup& world) {
  // BEGIN SOLUTION
  for (const Tensor& parameter : parameters)
    parameter.register_post_accumulate_grad_hook(
        [&] { world.all_reduce(parameter.grad(), sg::dist::ReduceOp::avg); });
  // END SOLUTION
}

std::vector<Tensors> plan_buckets(const Tensors& parameters, std::int64_t capacity) {
  // BEGIN SOLUTION
  std::vector<Tensors> buckets;
  std::int64_t filled = 0;
  for (auto parameter = parameters.rbegin(); parameter != parameters.rend(); ++parameter) {
    const std::int64_t bytes = 4 * parameter->numel();
    if (buckets.empty() || filled + bytes > capacity) {
      buckets.emplace_back();
      filled = 0;
    }
    buckets.back().push_back(*parameter);
    filled += bytes;
  }
  return buckets;
  // END SOLUTION
}

void average_together(const Tensors& bucket, const ProcessGroup& world) {
  // BEGIN SOLUTION
  std::vector<std::int64_t> lengths;
  std::int64_t total = 0;
  for (const Tensor& parameter : bucket) total += lengths.emplace_back(parameter.numel());
  const auto shared = std::make_shared<SharedBucket>();
  shared->flat = sg::zeros({total});
  const Tensors slots = shared->flat.split_with_sizes(lengths);

  for (std::size_t i = 0; i < bucket.size(); ++i) {
    // Backward writes straight into the flat tensor, so no gradient is ever copied.
    bucket[i].set_grad_destination(slots[i].view(bucket[i].shape()));
    bucket[i].register_post_accumulate_grad_hook([shared, world, members = bucket.size()] {
      if (++shared->ready != members) return;
      shared->ready = 0;
      shared->averaging = world.all_reduce_async(shared->flat, sg::dist::ReduceOp::avg);
      sg::autograd::on_backward_end([shared] { shared->averaging.wait(); });
    });
  }
  // END SOLUTION
}

Tensor loss_of_share(const Tensor& losses, const ProcessGroup& world) {
  // BEGIN SOLUTION
  const Tensor samples = sg::full({1}, losses.numel());
  world.all_reduce(samples);
  // The factor of world.size() undoes the division in the average of the gradients.
  return sg::sum(losses) * (world.size() / samples.item());
  // END SOLUTION
}
