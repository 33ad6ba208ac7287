#include "shardgrad/autograd/leaf.h"

#include "shardgrad/autograd/tensor_impl.h"

namespace shardgrad::detail {

kernels::Sink Leaf::sink(const Port& port) {
  if (before_write) before_write();
  const bool accumulate = grad.defined();
  if (!accumulate) {
    grad = destination.defined() ? gradient_in(destination)
                                 : Array(port.shape, port.dtype, port.device);
  }
  if (destination.defined()) destination.storage().bump_version();
  grad.storage().bump_version();
  grad.storage().classify(MemoryKind::gradients);
  return {grad, accumulate};
}

void Leaf::add(const Port& port, Array term) {
  if (grad.defined() || destination.defined() || !term.sole_owner() || !term.is_contiguous())
    return kernels::write(term, sink(port));
  if (before_write) before_write();
  grad = std::move(term);
  grad.storage().classify(MemoryKind::gradients);
}

Array gradient_in(const Array& buffer) {
  Array grad = buffer.window({});
  grad.storage().acquire();
  return grad;
}

void move_out_of_buffer(const Array& grad) {
  if (!grad.defined() || !grad.storage().borrowed()) return;
  const Array copy = kernels::clone(grad, grad.dtype());
  copy.storage().classify(MemoryKind::gradients);
  grad.move_onto(copy);
}

void drop_gradient(Array& grad) {
  if (grad.shared()) move_out_of_buffer(grad);
  grad = {};
}

}  // namespace shardgrad::detail
