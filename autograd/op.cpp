// Records an op in the graph. The constructor makes a node with an edge to each input's origin,
// `save` stores tensors in the node, and `attach` makes the node the origin of the outputs. On a
// first reading, skip the lines about tags, sources and LoRA.

#include "shardgrad/autograd/op.h"

#include <algorithm>
#include <atomic>

#include "shardgrad/autograd/anomaly.h"
#include "shardgrad/autograd/split/positions.h"
#include "shardgrad/autograd/workers.h"

namespace shardgrad::autograd {

using detail::Anomaly;
using detail::check;
using detail::impl_of;
using detail::Source;

namespace {

/// A new tensor over the same elements, without a history. If `tensor` has a history, the alias
/// counts as a view of it, because a write to the alias would change values that the graph uses.
Tensor alias_of(const Tensor& tensor) {
  const detail::TensorImpl& source = impl_of(tensor);
  Tensor alias = detail::wrap(detail::held_array(tensor));
  detail::TensorImpl& impl = impl_of(alias);
  impl.tag = source.tag;
  impl.base = source.base || !source.requires_grad ? source.base : detail::Access::pointer(tensor);
  if (impl.base) impl.rewrites = impl.base->rewrites;
  return alias;
}

/// An output may get its tag inside the op, where nothing is recorded. This links that tag, and its
/// term, to the node that is now the output's origin.
void adopt_tag(const Tensor& output) {
  detail::TensorImpl& impl = impl_of(output);
  const std::shared_ptr<const detail::Tag> tag = impl.tag;
  const detail::Tag& innermost = tag->inner ? *tag->inner : *tag;
  if (!innermost.term.defined()) {
    detail::split::with_tag(output, tag);
    return;
  }
  const Tensor term = detail::wrap(detail::held_array(innermost.term));
  impl_of(term).origin = impl.origin;
  impl_of(term).requires_grad = impl.requires_grad;
  detail::split::with_term(output, innermost.group, term);
  if (tag->inner) detail::split::with_positions(output, *tag);
}

/// For an op that reads a weight to which `layer` adds a LoRA update. Throws if the op is a product
/// outside that layer, and otherwise returns the `adapted_in` of the op's results.
std::shared_ptr<const std::string> follow_adapted_weight(
    const std::string& op, std::span<const Tensor> inputs,
    const std::shared_ptr<const std::string>& layer) {
  // An embedding that is tied to the layer looks up rows of the weight, and has no adapter.
  const auto is_index = [](const Tensor& x) {
    return x.defined() && (x.dtype() == int64 || x.dtype() == int32);
  };
  if (detail::in_layer_product || std::ranges::any_of(inputs, is_index)) return nullptr;
  check(op != "linear" && op != "matmul" && op != "linear_cross_entropy",
        "{}: the weight of '{}' is used outside that layer's forward, which leaves out its LoRA "
        "adapter; call the layer, or give add_lora targets that do not include it",
        op, *layer);
  return layer;
}

/// The source of a result, given that of the earlier inputs, `a`, and that of the next one, `b`.
Source joined(Source a, Source b) {
  if (a == Source::unknown) return b == Source::unknown ? Source::other : b;
  if (a == Source::parameters && b == Source::parameters) return a;
  return std::max({a, b, Source::other});
}

}  // namespace

Op::Op(std::string_view name, std::span<const Tensor> inputs)
    : name_(name), outer_(detail::modes()) {
  const detail::TensorImpl* first = nullptr;
  bool any_needs_grad = false;
  for (const Tensor& input : inputs) {
    if (!input.defined()) continue;
    const detail::TensorImpl& impl = impl_of(input);
    if (first == nullptr) first = &impl;
    if (impl.array.device() != first->array.device())
      detail::fail("{}: tensors are on different devices: {} and {}", name_, first->array.device(),
                   impl.array.device());
    any_needs_grad = any_needs_grad || impl.requires_grad;
    check(!outer_.grad || !impl.base || impl.base->rewrites == impl.rewrites,
          "{}: an input is a view of a tensor that a differentiable in-place op has changed since; "
          "take the view again",
          name_);
    const detail::TensorImpl& owner = impl.base ? *impl.base : impl;
    const auto& viewed = owner.stands_for_view;
    check(!viewed || viewed->part.storage().version() == viewed->version,
          "{}: an input is a view that had to gather split positions, and its tensor has been "
          "written to since; take the view again, or clone it first",
          name_);
    source_ = joined(source_, source_of(impl));
    if (source_ == Source::drawn) drawn_elements_ = input.numel();
    if (impl.tag) {
      detail::split::mark_port(input);
      if (impl.tag->term.defined()) terms_.emplace_back(&input - inputs.data(), impl.tag->term);
    }
    if (const auto& layer = owner.adapted_in)
      adapted_in_ = follow_adapted_weight(name_, inputs, layer);
    // An infinity that is already in an input, such as a mask, is not this op's fault.
    if (outer_.anomaly && find_anomaly(impl.array) == Anomaly::infinity) infinity_allowed_ = true;
  }
  if (outer_.grad && any_needs_grad) {
    node_ = std::make_shared<detail::Node>(name_);
    node_->inputs.reserve(inputs.size());
    for (const Tensor& input : inputs) {
      node_->inputs.push_back(input.requires_grad() ? impl_of(input).origin : detail::Edge{});
    }
  }
  detail::modes() = {.grad = false, .op = &running_, .recomputing = outer_.recomputing};
}

void Op::restore_modes() {
  if (!std::exchange(finished_, true)) detail::modes() = outer_;
}

bool Op::needs_grad(std::size_t input) const {
  return node_ && input < node_->inputs.size() && node_->inputs[input].node;
}

void Op::save(std::initializer_list<Tensor> tensors) {
  if (!node_) return;
  node_->saved.reserve(node_->saved.size() + tensors.size());
  for (const Tensor& tensor : tensors) node_->saved.emplace_back(tensor, outer_.pack);
}

void Op::attach(std::span<Tensor> outputs, BackwardFunction backward) {
  check(!finished_, "{}: finish was called twice", name_);
  restore_modes();
  span_.end();
  static std::atomic<std::uint64_t> sequence = 0;
  if (node_) {
    node_->sequence = sequence.fetch_add(1, std::memory_order_relaxed);
    node_->worker = detail::Worker::current();
    node_->backward = std::move(backward);
    node_->pure = pure_;
    node_->outputs.reserve(outputs.size());
  }
  for (Tensor& output : outputs) {
    check(output.defined(), "{}: an output is undefined", name_);
    if (outer_.anomaly) {
      const Anomaly anomaly = find_anomaly(impl_of(output).array);
      check(anomaly <= (infinity_allowed_ ? Anomaly::infinity : Anomaly::none),
            "{}: produced {} in forward", name_, describe(anomaly));
    }
    // A tensor that someone else holds, such as an input, keeps its own history.
    const bool held = detail::Access::pointer(output).use_count() > 1;
    if (held && !node_) continue;
    if (node_ && (held || impl_of(output).origin.node)) output = alias_of(output);
    detail::TensorImpl& impl = impl_of(output);
    impl.source =
        source_ == Source::drawn && output.numel() != drawn_elements_ ? Source::other : source_;
    if (adapted_in_) impl.adapted_in = adapted_in_;
    if (!node_) continue;
    if (is_floating_point(output.dtype())) {
      impl.origin = {node_, node_->outputs.size()};
      impl.requires_grad = true;
    }
    node_->outputs.emplace_back(impl.array);
    if (impl.tag) adopt_tag(output);
  }
  // If the op called a collective on its inputs' terms, its backward gives the gradients of those
  // terms. So the edges must lead to the terms, and not to the combined inputs.
  if (!node_ || !running_.combines_by_hand) return;
  for (const auto& [input, term] : terms_) {
    if (term.requires_grad()) node_->inputs[input] = impl_of(term).origin;
  }
}

}  // namespace shardgrad::autograd
