#include "shardgrad/autograd/leaf.h"

#include "shardgrad/autograd/tensor_impl.h"

namespace shardgrad::detail {

kernels::Sink Leaf::sink(const Port& port) {
  const bool accumulate = grad.defined();
  if (!accumulate)
    grad = destination.defined() ? destination : Array(port.shape, port.dtype, port.device);
  grad.storage().bump_version();
  if (!destination.defined()) grad.storage().classify(MemoryKind::gradients);
  return {grad, accumulate};
}

void Leaf::add(const Port& port, Array term) {
  if (grad.defined() || destination.defined() || !term.sole_owner() || !term.is_contiguous())
    return kernels::write(term, sink(port));
  grad = std::move(term);
  grad.storage().classify(MemoryKind::gradients);
}

}  // namespace shardgrad::detail
