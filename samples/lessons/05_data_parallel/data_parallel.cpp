// The handout is docs/course/05_data_parallel.md, and data_parallel.h has the contracts.

#include "data_parallel.h"

#include <algorithm>

// BEGIN HELPERS
namespace {

/// The weights change in every step, so they are copied to the share's device in every step.
Tensor run_replica(const Model& model, const Tensors& weights, const Tensor& share) {
  Tensors replica;
  for (const Tensor& weight : weights) replica.push_back(carry(weight, share.device().index));
  return model(replica, share);
}

}  // namespace
// END HELPERS

Tensor carry(const Tensor& x, int device) {
  // BEGIN SOLUTION
  const int home = x.device().index;
  if (home == device) return x;
  sg::autograd::Op op("carry", {x});
  return op.finish(copy_to(x, device), [home](sg::autograd::Backward& back) {
    back.add_grad(0, copy_to(back.grad(), home));
  });
  // END SOLUTION
}

Tensors scatter(const Tensor& batch, int devices) {
  // BEGIN SOLUTION
  const std::int64_t samples = batch.size(0);
  const std::int64_t used = std::min<std::int64_t>(samples, devices);
  std::vector<std::int64_t> lengths(used, samples / used);
  for (std::int64_t i = 0; i < samples % used; ++i) ++lengths[i];
  Tensors shares = batch.split_with_sizes(lengths);
  for (int device = 0; device < std::ssize(shares); ++device)
    shares[device] = carry(shares[device], device);
  return shares;
  // END SOLUTION
}

Tensor parallel_forward(const Model& model, const Tensors& weights, const Tensor& batch,
                        int devices) {
  // BEGIN SOLUTION
  Tensors outputs;
  for (const Tensor& share : scatter(batch, devices))
    outputs.push_back(carry(run_replica(model, weights, share), 0));
  return sg::cat(outputs);
  // END SOLUTION
}

Tensor parallel_loss(const Model& model, const Loss& loss, const Tensors& weights,
                     const Tensor& batch, int devices) {
  // BEGIN SOLUTION
  Tensor total = sg::zeros({});
  for (const Tensor& share : scatter(batch, devices)) {
    const double fraction = static_cast<double>(share.size(0)) / batch.size(0);
    total = total + carry(loss(run_replica(model, weights, share)), 0) * fraction;
  }
  return total;
  // END SOLUTION
}
