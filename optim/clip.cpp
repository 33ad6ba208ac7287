#include "shardgrad/optim/clip.h"

#include <algorithm>

#include "shardgrad/autograd/ops/creation.h"
#include "shardgrad/autograd/ops/elementwise.h"
#include "shardgrad/autograd/tensor_impl.h"

namespace shardgrad::optim {

Tensor grad_norm(const std::vector<Tensor>& parameters) {
  struct Part {
    detail::ShardGroup* group;
    Device device;
    std::vector<detail::Array> grads;
  };
  std::vector<Part> parts;  // in order of appearance, which is the same on every rank
  for (const Tensor& parameter : parameters) {
    detail::ShardGroup* group = detail::shard_group(parameter);
    auto part = std::ranges::find_if(
        parts, [&](const Part& p) { return p.group == group && p.device == parameter.device(); });
    if (part == parts.end()) part = parts.insert(part, {group, parameter.device(), {}});
    if (const detail::Array& grad = detail::local_grad(parameter); grad.defined())
      part->grads.push_back(grad);
  }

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

Tensor clip_grad_norm_(const std::vector<Tensor>& parameters, double max_norm) {
  detail::check(max_norm >= 0, "clip_grad_norm_: max_norm cannot be negative, got {}", max_norm);
  Tensor norm = grad_norm(parameters);
  const Tensor factor = clamp(max_norm / (norm + 1e-6), {}, 1);
  if (factor.item() == 1) return norm;
  for (const Tensor& parameter : parameters) {
    if (const Tensor grad = parameter.grad(); grad.defined())
      grad *= factor.to(detail::compute_type(grad.dtype())).to(grad.device());
  }
  return norm;
}

}  // namespace shardgrad::optim
