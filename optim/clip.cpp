#include "shardgrad/optim/clip.h"

#include <algorithm>

#include "shardgrad/autograd/ops/creation.h"
#include "shardgrad/autograd/ops/elementwise.h"
#include "shardgrad/autograd/partial_sums.h"
#include "shardgrad/kernels/same_bits.h"
#include "shardgrad/kernels/square_bins.h"
#include "shardgrad/optim/gradients.h"
#include "shardgrad/optim/offload.h"

namespace shardgrad {
namespace {

/// Gradients that one kernel can take together.
struct Part {
  detail::PartialSums::Groups groups;
  Device device;
  bool duplicate;
  std::vector<detail::Array> grads;
};

/// Groups the gradients into parts, in order of appearance, which is the same on every rank.
std::vector<Part> parts_of(const std::vector<Tensor>& parameters) {
  static const detail::Placement whole;
  std::vector<Part> parts;
  for (const Tensor& parameter : parameters) {
    const detail::Placement* found = detail::find_placement(parameter);
    const detail::Placement& placement = found != nullptr ? *found : whole;
    auto part = std::ranges::find_if(parts, [&](const Part& p) {
      return p.groups == placement.groups && p.device == parameter.device() &&
             p.duplicate == placement.duplicate;
    });
    if (part == parts.end())
      part = parts.insert(part, {placement.groups, parameter.device(), placement.duplicate});
    if (const detail::Array& grad = detail::local_grad(parameter); grad.defined())
      part->grads.push_back(grad);
  }
  return parts;
}

/// The norm for an exact run: it has the same bits however the gradients are sharded.
Tensor norm_from_bins(const std::vector<Part>& parts) {
  using kernels::SquareBins;
  detail::PartialSums sums;
  for (const Part& part : parts) {
    const detail::Array bins = kernels::zeros({SquareBins::count}, int64, part.device);
    if (!part.duplicate) kernels::launch(part.device, kernels::BinSquares{part.grads, bins});
    sums.add(part.groups, detail::wrap(bins));
  }
  const Tensor bins = std::move(sums).total();
  return tensor(std::sqrt(SquareBins::total(bins.to_vector<std::int64_t>())),
                {.dtype = float64, .device = bins.device()});
}

}  // namespace

void detail::scale_gradients(const std::vector<Tensor>& parameters, const Tensor& factor) {
  const TraceScope span("scale gradients", "optimizer");
  for (const Tensor& parameter : parameters) {
    if (const auto copies = Offload::of(parameter)) copies->note_scaling(parameter, factor);
  }
  for (const Part& part : parts_of(parameters)) {
    kernels::launch(part.device, kernels::Scale{part.grads, array_of(factor.to(part.device))});
    for (const Array& grad : part.grads) grad.storage().bump_version();
  }
}

Tensor optim::grad_norm(const std::vector<Tensor>& parameters) {
  if (parameters.empty()) return zeros({}, {.dtype = float64});
  const TraceScope span("grad_norm", "optimizer");
  if (kernels::same_bits_asked()) return norm_from_bins(parts_of(parameters));
  detail::PartialSums sums;
  for (const Part& part : parts_of(parameters)) {
    const detail::Array squares = kernels::zeros({}, float64, part.device);
    if (!part.duplicate) kernels::launch(part.device, kernels::SumOfSquares{part.grads, squares});
    sums.add(part.groups, detail::wrap(squares));
  }
  return sqrt(std::move(sums).total());
}

Tensor optim::clip_grad_norm_(const std::vector<Tensor>& parameters, double max_norm) {
  detail::check(max_norm >= 0, "clip_grad_norm_: max_norm cannot be negative, got {}", max_norm);
  Tensor norm = grad_norm(parameters);
  detail::scale_gradients(parameters, clamp(max_norm / (norm + 1e-6), {}, 1));
  return norm;
}

}  // namespace shardgrad
