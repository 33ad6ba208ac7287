#include "shardgrad/optim/clip.h"

#include <algorithm>

#include "shardgrad/autograd/ops/creation.h"
#include "shardgrad/autograd/ops/elementwise.h"
#include "shardgrad/autograd/tensor_impl.h"
#include "shardgrad/optim/gradients.h"

namespace shardgrad {
namespace {

/// Gradients that one kernel and one collective can take together.
struct Part {
  detail::ShardGroup* group;
  Device device;
  std::vector<detail::Array> grads;
};

/// In order of appearance, which is the same on every rank.
std::vector<Part> parts_of(const std::vector<Tensor>& parameters) {
  std::vector<Part> parts;
  for (const Tensor& parameter : parameters) {
    detail::ShardGroup* group = detail::shard_group(parameter);
    auto part = std::ranges::find_if(
        parts, [&](const Part& p) { return p.group == group && p.device == parameter.device(); });
    if (part == parts.end()) part = parts.insert(part, {group, parameter.device(), {}});
    if (const detail::Array& grad = detail::local_grad(parameter); grad.defined())
      part->grads.push_back(grad);
  }
  return parts;
}

}  // namespace

void detail::scale_gradients(const std::vector<Tensor>& parameters, const Tensor& factor) {
  for (const auto& [group, device, grads] : parts_of(parameters)) {
    kernels::launch(device, kernels::Scale{grads, array_of(factor.to(device))});
    for (const Array& grad : grads) grad.storage().bump_version();
  }
}

Tensor optim::grad_norm(const std::vector<Tensor>& parameters) {
  const std::vector<Part> parts = parts_of(parameters);
  const Tensor total =
      zeros({}, {.dtype = float64, .device = parts.empty() ? cpu : parts[0].device});
  for (const auto& [group, device, grads] : parts) {
    const detail::Array squares = kernels::zeros({}, float64, device);
    kernels::launch(device, kernels::SumOfSquares{grads, squares});
    if (group != nullptr) group->sum_over_ranks(squares);
    total += detail::wrap(squares).to(total.device());
  }
  return sqrt(total);
}

Tensor optim::clip_grad_norm_(const std::vector<Tensor>& parameters, double max_norm) {
  detail::check(max_norm >= 0, "clip_grad_norm_: max_norm cannot be negative, got {}", max_norm);
  Tensor norm = grad_norm(parameters);
  detail::scale_gradients(parameters, clamp(max_norm / (norm + 1e-6), {}, 1));
  return norm;
}

}  // namespace shardgrad
