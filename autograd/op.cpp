#include "shardgrad/autograd/op.h"

#include <algorithm>
#include <atomic>

#include "shardgrad/autograd/anomaly.h"
#include "shardgrad/autograd/tensor_impl.h"

namespace shardgrad::autograd {

using detail::Anomaly;
using detail::check;
using detail::impl_of;

namespace {

/// The same elements without a history. If they have one elsewhere the result counts as a view,
/// because writing to it would change them behind that history's back.
Tensor alias_of(const Tensor& tensor) {
  const detail::TensorImpl& source = impl_of(tensor);
  Tensor alias = detail::wrap(detail::array_of(tensor));
  detail::TensorImpl& impl = impl_of(alias);
  impl.base = source.base || !source.requires_grad ? source.base : detail::Access::pointer(tensor);
  if (impl.base) impl.rewrites = impl.base->rewrites;
  return alias;
}

}  // namespace

Op::Op(std::string_view name, std::span<const Tensor> inputs)
    : name_(name), outer_(detail::modes()) {
  std::optional<Device> device;
  for (const Tensor& input : inputs) {
    if (!input.defined()) continue;
    const detail::TensorImpl& impl = impl_of(input);
    if (!device) device = input.device();
    check(input.device() == *device, "{}: tensors are on different devices: {} and {}", name_,
          *device, input.device());
    check(!outer_.grad || !impl.base || impl.base->rewrites == impl.rewrites,
          "{}: an input is a view of a tensor that a differentiable in-place op has changed since; "
          "take the view again",
          name_);
    // A mask's infinities are deliberate, and so is passing them on.
    if (outer_.anomaly && find_anomaly(impl.array) == Anomaly::infinity) infinity_allowed_ = true;
  }
  if (outer_.grad && std::ranges::any_of(inputs, &Tensor::requires_grad)) {
    node_ = std::make_shared<detail::Node>(name_);
    node_->inputs.reserve(inputs.size());
    for (const Tensor& input : inputs) {
      node_->inputs.push_back(input.requires_grad() ? impl_of(input).origin : detail::Edge{});
    }
  }
  detail::modes() = {.grad = false, .recomputing = outer_.recomputing};
}

void Op::restore_modes() {
  if (!std::exchange(finished_, true)) detail::modes() = outer_;
}

bool Op::needs_grad(std::size_t input) const {
  return node_ && input < node_->inputs.size() && node_->inputs[input].node;
}

void Op::save(std::initializer_list<Tensor> tensors) {
  if (!node_) return;
  for (const Tensor& tensor : tensors) node_->saved.emplace_back(tensor, outer_.pack);
}

void Op::attach(std::span<Tensor> outputs, BackwardFunction backward) {
  check(!finished_, "{}: finish was called twice", name_);
  restore_modes();
  span_.end();
  static std::atomic<std::uint64_t> sequence = 0;
  if (node_) {
    node_->sequence = sequence.fetch_add(1, std::memory_order_relaxed);
    node_->backward = std::move(backward);
  }
  for (Tensor& output : outputs) {
    check(output.defined(), "{}: an output is undefined", name_);
    if (outer_.anomaly) {
      const Anomaly anomaly = find_anomaly(impl_of(output).array);
      check(anomaly <= (infinity_allowed_ ? Anomaly::infinity : Anomaly::none),
            "{}: produced {} in forward", name_, describe(anomaly));
    }
    if (!node_) continue;
    // A tensor that someone else holds, such as an input, keeps its own history.
    if (detail::Access::pointer(output).use_count() > 1 || impl_of(output).origin.node) {
      output = alias_of(output);
    }
    detail::TensorImpl& impl = impl_of(output);
    if (is_floating_point(output.dtype())) {
      impl.origin = {node_, node_->outputs.size()};
      impl.requires_grad = true;
    }
    node_->outputs.emplace_back(impl.array);
  }
}

}  // namespace shardgrad::autograd
