#pragma once

#include <cstdint>
#include <memory>

#include "shardgrad/autograd/node.h"
#include "shardgrad/autograd/placement.h"
#include "shardgrad/kernels/launch.h"

// The inside of a Tensor, and what the library's own ops use to reach it.
namespace shardgrad::detail {

struct TensorImpl {
  explicit TensorImpl(Array&& elements) : array(std::move(elements)) {}

  Array array;
  Edge origin;
  bool requires_grad = false;

  // A differentiable in-place write gives a tensor a new origin, but views that were taken earlier
  // keep the old one. An op detects such a stale view by comparing its `rewrites` with its base's.
  std::shared_ptr<TensorImpl> base;  // set for a view
  std::uint32_t rewrites = 0;        // such writes so far; a view copies its base's count

  /// Set if this tensor is a copy, gathered from the ranks, where a program on one rank would have
  /// got a view. A write to the copy or to the original would not reach the other, so writing to
  /// the copy throws, and so does using it after the original has changed.
  struct Viewed {
    Array part;
    std::uint64_t version;
  };
  std::shared_ptr<const Viewed> stands_for_view;

  Source source = Source::unknown;
  std::shared_ptr<const Tag> tag;  // see split/tag.h

  std::unique_ptr<Initializer> pending;  // set until the elements are first needed
  std::shared_ptr<const Placement> placement;
  std::unique_ptr<Shard> shard;
  /// For a parameter, the groups whose ranks all hold the same part of it.
  std::vector<std::shared_ptr<ShardGroup>> copies;

  /// The path of the layer that adds a LoRA update to this weight, or to the weight that this was
  /// computed from. A product outside a layer would leave the update out, and so throws.
  std::shared_ptr<const std::string> adapted_in;
};

/// True while a layer multiplies by its own weight.
inline thread_local bool in_layer_product = false;

struct Access {
  static const std::shared_ptr<TensorImpl>& pointer(const Tensor& tensor) { return tensor.impl_; }
  static std::shared_ptr<TensorImpl>& pointer(Tensor& tensor) { return tensor.impl_; }
  static kernels::Sink sink(autograd::Backward& backward, std::size_t input);
  /// Takes a saved tensor away from the pass, so that its memory can become a gradient.
  static Tensor take_saved(autograd::Backward& backward, std::size_t index) {
    return std::exchange(backward.saved_.at(index), {});
  }
  /// Null unless the op records a history inside a selective `checkpoint`.
  static KeptResults* kept_results(const autograd::Op& op) {
    return op.node_ ? op.outer_.kept : nullptr;
  }
  static void make_pure(autograd::Op& op) { op.pure_ = true; }
  static void allow_infinity(autograd::Op& op) { op.infinity_allowed_ = true; }
};

inline TensorImpl& impl_of(const Tensor& tensor) {
  check(tensor.defined(), "an undefined tensor was used");
  return *Access::pointer(tensor);
}

void materialise(const Tensor& tensor);

/// Calls `callback` when something first reads the elements of a contiguous tensor.
inline void on_first_use(const Tensor& tensor, const std::function<void()>& callback) {
  impl_of(tensor).pending = std::make_unique<Initializer>(
      Initializer{.source = [callback](Run /*run*/, const Array& /*filled*/) { callback(); }});
}

/// The elements that this rank holds, which of a split tensor are only a part.
inline const Array& held_array(const Tensor& tensor) {
  const TensorImpl& impl = impl_of(tensor);
  if (impl.pending) materialise(tensor);
  return impl.array;
}

/// The elements for a kernel. An op that passes a split tensor here lacks a rule in split/rules.h,
/// so this throws.
inline const Array& array_of(const Tensor& tensor) {
  if (impl_of(tensor).tag) check_readable(tensor, false);
  return held_array(tensor);
}

/// Whether any of these needs the rules of split/rules.h.
template <class... Tensors>
bool tagged(const Tensors&... tensors) {
  return ((tensors.defined() && Access::pointer(tensors)->tag) || ...);
}

inline Source source_of(const TensorImpl& impl) {
  const bool is_parameter = impl.shard || (impl.source == Source::unknown &&
                                           impl.array.storage().kind() == MemoryKind::weights);
  return is_parameter ? Source::parameters : impl.source;
}

/// Undefined for an undefined tensor.
inline const Array& optional_array(const Tensor& tensor) {
  static const Array none;
  return tensor.defined() ? array_of(tensor) : none;
}

/// A tensor without history; undefined for an undefined array.
inline Tensor wrap(Array array) {
  Tensor tensor;
  if (!array.defined()) return tensor;
  Access::pointer(tensor) = std::make_shared<TensorImpl>(std::move(array));
  return tensor;
}

/// Contiguous memory for a kernel to put an input's gradient in; undefined if none is needed.
inline kernels::Sink grad_sink(autograd::Backward& backward, std::size_t input) {
  return Access::sink(backward, input);
}

/// `grad_sink` for kernels that can only add: the memory holds the gradient so far, or zeros.
inline Array zeroed_grad_sink(autograd::Backward& backward, std::size_t input) {
  const kernels::Sink sink = grad_sink(backward, input);
  if (!sink.accumulate) kernels::fill(sink.array, 0);
  return sink.array;
}

/// The gradient state of a leaf, made on first use.
Leaf& leaf_of(const char* op, const Tensor& tensor);

}  // namespace shardgrad::detail
