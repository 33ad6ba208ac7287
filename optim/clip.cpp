#include "shardgrad/optim/clip.h"

#include <algorithm>

#include "shardgrad/autograd/ops/creation.h"
#include "shardgrad/autograd/ops/elementwise.h"
#include "shardgrad/autograd/tensor_impl.h"
#include "shardgrad/optim/gradients.h"

namespace shardgrad {
namespace {

using Groups = std::vector<std::shared_ptr<detail::ShardGroup>>;

/// Gradients that one kernel can take together.
struct Part {
  Groups groups;
  Device device;
  bool duplicate;
  std::vector<detail::Array> grads;
};

/// In order of appearance, which is the same on every rank.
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

/// Numbers that have yet to be summed over their groups.
class PartialSums {
 public:
  void add(const Groups& groups, const Tensor& value) {
    const auto same = std::ranges::find(sums_, groups, &Sum::groups);
    if (same == sums_.end()) return sums_.push_back({groups, value});
    same->value += value.to(same->value.device());
  }

  /// Those with the most groups go first. They then join the sums that pipeline stages without the
  /// parameter have too, so all ranks of a group run the same collectives.
  Tensor total() && {
    while (true) {
      const auto longest =
          std::ranges::max_element(sums_, {}, [](const Sum& sum) { return sum.groups.size(); });
      if (longest->groups.empty()) return longest->value;
      const auto [groups, value] = *longest;
      sums_.erase(longest);
      groups.front()->sum_over_ranks(detail::array_of(value));
      add({groups.begin() + 1, groups.end()}, value);
    }
  }

 private:
  struct Sum {
    Groups groups;
    Tensor value;
  };
  std::vector<Sum> sums_;
};

}  // namespace

void detail::scale_gradients(const std::vector<Tensor>& parameters, const Tensor& factor) {
  const TraceScope span("scale gradients", "optimizer");
  for (const Part& part : parts_of(parameters)) {
    kernels::launch(part.device, kernels::Scale{part.grads, array_of(factor.to(part.device))});
    for (const Array& grad : part.grads) grad.storage().bump_version();
  }
}

Tensor optim::grad_norm(const std::vector<Tensor>& parameters) {
  if (parameters.empty()) return zeros({}, {.dtype = float64});
  const TraceScope span("grad_norm", "optimizer");
  PartialSums sums;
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
