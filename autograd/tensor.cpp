#include "shardgrad/autograd/tensor.h"

#include <cstring>

#include "shardgrad/autograd/engine.h"
#include "shardgrad/autograd/split/tag.h"

namespace shardgrad {

using detail::Array;
using detail::check;
using detail::impl_of;

detail::Leaf& detail::leaf_of(const char* op, const Tensor& tensor) {
  TensorImpl& impl = impl_of(tensor);
  if (!impl.origin.node) {
    impl.origin.node = std::make_shared<Node>("leaf");
    impl.origin.node->outputs.emplace_back(impl.array);
    impl.origin.node->leaf = std::make_unique<Leaf>();
  }
  check(impl.origin.node->leaf != nullptr, "{}: needs a leaf, but this tensor is the result of {}",
        op, impl.origin.node->name);
  return *impl.origin.node->leaf;
}

const Shape& Tensor::shape() const {
  const detail::TensorImpl& impl = impl_of(*this);
  return impl.tag && impl.tag->of_positions() ? impl.tag->shown : impl.array.shape();
}
const Shape& Tensor::strides() const { return impl_of(*this).array.strides(); }
DType Tensor::dtype() const { return impl_of(*this).array.dtype(); }
Device Tensor::device() const { return impl_of(*this).array.device(); }
bool Tensor::is_contiguous() const { return impl_of(*this).array.is_contiguous(); }

void Tensor::read(std::span<std::byte> into, DType dtype) const {
  check(std::ssize(into) == numel() * element_size(dtype), "item: needs one element, got shape {}",
        shape());
  if (into.empty()) return;
  const Array dense =
      kernels::contiguous(kernels::cast(kernels::move_to(detail::array_of(*this), cpu), dtype));
  std::memcpy(into.data(), dense.bytes().data(), into.size());
}

bool Tensor::requires_grad() const { return defined() && impl_->requires_grad; }

const Tensor& Tensor::requires_grad_(bool value) const {
  if (value == requires_grad()) return *this;
  check(!value || is_floating_point(dtype()),
        "requires_grad_: needs a floating-point tensor, got {}", dtype());
  detail::leaf_of("requires_grad_", *this);
  impl_->requires_grad = value;
  return *this;
}

bool Tensor::is_leaf() const {
  const auto& node = impl_of(*this).origin.node;
  return !node || node->leaf;
}

void Tensor::backward(const Tensor& grad, BackwardOptions options) const {
  autograd::backward({*this}, {grad}, options);
}

Tensor Tensor::grad() const {
  Tensor grad = detail::wrap(detail::local_grad(*this));
  if (!grad.defined()) return grad;
  // Ops see this rank's elements as an ordinary tensor. The placement is for `full_tensor`.
  impl_of(grad).placement = impl_->placement;
  // A split leaf that is not a parameter is an activation, and its gradient gets the same split.
  if (!impl_->placement && is_split(*this)) impl_of(grad).tag = detail::split::splits_of(*this);
  if (impl_->origin.node && impl_->origin.node->summed_over)
    detail::split::with_term(grad, impl_->origin.node->summed_over, {});
  return grad;
}

Tensor Tensor::local() const { return detail::wrap(detail::local_value(*this)); }

Shape Tensor::full_shape() const {
  return is_split(*this) ? detail::split::whole_shape(*this) : detail::whole_shape(*this);
}

Tensor Tensor::full_tensor() const {
  if (is_split(*this) && !impl_->placement) return make_whole(detach());
  return detail::wrap(detail::assemble(*this, detail::local_value(*this)));
}

void Tensor::set_grad(const Tensor& grad) const {
  detail::Leaf& leaf = detail::leaf_of("set_grad", *this);
  impl_->origin.node->summed_over = nullptr;
  detail::Shard* shard = impl_->shard.get();
  if (grad.defined()) {
    const Shape& expected = shard != nullptr ? shard->value.shape() : shape();
    check(grad.shape() == expected, "set_grad: expected shape {}, got {}", expected, grad.shape());
    check(shard == nullptr || grad.device() == device(),
          "set_grad: the gradient of a shard on {} must be there too, got one on {}", device(),
          grad.device());
  }
  const Array source = detail::optional_array(grad);
  detail::drop_gradient(leaf.grad);
  if (shard != nullptr) {
    detail::drop_gradient(shard->grad);
    if (grad.defined()) shard->grad = kernels::clone(source, shard->value.dtype());
    return;
  }
  if (grad.defined()) kernels::write(source, leaf.sink(impl_->origin.node->outputs[0]));
}

void Tensor::set_grad_destination(const Tensor& buffer) const {
  detail::Leaf& leaf = detail::leaf_of("set_grad_destination", *this);
  if (buffer.defined()) {
    check(buffer.shape() == shape() && buffer.is_contiguous() &&
              is_floating_point(buffer.dtype()) && buffer.device() == device(),
          "set_grad_destination: needs a contiguous floating-point {} on {}, got {} {} with "
          "strides {} on {}",
          shape(), device(), buffer.dtype(), buffer.shape(), buffer.strides(), buffer.device());
  }
  leaf.destination = detail::optional_array(buffer);
  if (leaf.grad.defined()) set_grad(detail::wrap(leaf.grad));
}

HookHandle Tensor::register_hook(std::function<Tensor(const Tensor&)> hook) const {
  check(requires_grad(), "register_hook: the tensor needs no gradient");
  return impl_->origin.node->outputs[impl_->origin.output].hooks.add(std::move(hook));
}

HookHandle Tensor::register_post_accumulate_grad_hook(std::function<void()> hook) const {
  detail::Leaf& leaf = detail::leaf_of("register_post_accumulate_grad_hook", *this);
  return (leaf.after_averaging ? *leaf.after_averaging : leaf.after_accumulation)
      .add(std::move(hook));
}

}  // namespace shardgrad
