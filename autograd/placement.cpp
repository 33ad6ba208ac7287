#include "shardgrad/autograd/placement.h"

#include "shardgrad/autograd/tensor_impl.h"
#include "shardgrad/core/random.h"

namespace shardgrad::detail {
namespace {

/// Calls `body(run, its elements in local)` for each run that this rank owns.
void for_each_run(const Tensor& tensor, const Array& local, const auto& body) {
  const Shard* shard = impl_of(tensor).shard.get();
  const Array flat = local.flat();
  std::int64_t offset = 0;
  for (const Run& run : shard != nullptr ? shard->runs : std::vector{Run{0, tensor.numel()}}) {
    body(run, flat.narrow(0, offset, run.count));
    offset += run.count;
  }
}

void apply(const Initializer& recipe, const Tensor& tensor, const Array& local) {
  if (!local.is_contiguous()) {
    const Array dense(local.shape(), local.dtype(), local.device());
    apply(recipe, tensor, dense);
    kernels::copy(dense, local);
    return;
  }
  for_each_run(tensor, local, [&](Run run, const Array& part) {
    if (!recipe.distribution) return kernels::fill(part, recipe.a);
    kernels::launch(
        part.device(),
        kernels::Random{
            *recipe.distribution, recipe.a, recipe.b, {recipe.key.key, run.first}, part});
  });
}

Array deferred_array(const Shape& shape, DType dtype, Device device) {
  return Array::released(shape, dtype, device, "a parameter was read before it was initialised");
}

void rebind(TensorImpl& impl, Array array) {
  impl.array = std::move(array);
  if (!impl.origin.node) return;
  Port& port = impl.origin.node->outputs[0];
  port.dtype = impl.array.dtype();
  port.device = impl.array.device();
  impl.origin.node->leaf->grad = {};
}

}  // namespace

Tensor deferred_tensor(const Shape& shape, DType dtype, Device device,
                       const Initializer& initializer) {
  Tensor tensor = wrap(deferred_array(shape, dtype, device));
  impl_of(tensor).pending = std::make_unique<Initializer>(initializer);
  impl_of(tensor).pending->key = Generator::current().draw_for_parameter();
  return tensor;
}

void materialise(const Tensor& tensor) {
  TensorImpl& impl = impl_of(tensor);
  impl.array.storage().acquire();
  apply(*std::exchange(impl.pending, nullptr), tensor, impl.array);
}

void initialise(const Tensor& tensor, Initializer initializer) {
  initializer.key = Generator::current().draw_for_parameter();
  if (impl_of(tensor).pending) {
    *impl_of(tensor).pending = initializer;
    return;
  }
  apply(initializer, tensor, local_value(tensor));
  local_value(tensor).storage().bump_version();
}

const Array& local_value(const Tensor& tensor) {
  const auto& shard = impl_of(tensor).shard;
  return shard ? shard->value : array_of(tensor);
}

const Array& local_grad(const Tensor& tensor) {
  const TensorImpl& impl = impl_of(tensor);
  if (impl.shard) return impl.shard->grad;
  return impl.origin.node && impl.origin.node->leaf ? impl.origin.node->leaf->grad
                                                    : optional_array({});
}

ShardGroup* shard_group(const Tensor& tensor) {
  const auto& shard = impl_of(tensor).shard;
  return shard ? shard->group.get() : nullptr;
}

void take_local(const Tensor& tensor, const Array& whole, const Array& local) {
  if (shard_group(tensor) == nullptr) return kernels::copy(whole, local);
  const Array flat = kernels::reshape(whole, {whole.numel()});
  for_each_run(tensor, local, [&](Run run, const Array& part) {
    kernels::copy(flat.narrow(0, run.first, run.count), part);
  });
}

Array assemble(const Tensor& tensor, const Array& local) {
  ShardGroup* group = shard_group(tensor);
  if (group == nullptr) return local;
  const Array whole = kernels::zeros({tensor.numel()}, local.dtype(), local.device());
  for_each_run(tensor, local, [&](Run run, const Array& part) {
    kernels::copy(part, whole.narrow(0, run.first, run.count));
  });
  group->sum_over_ranks(whole.as_bytes());  // only one rank's byte is not 0, so every bit survives
  return whole.view(tensor.shape());
}

void assign(const Tensor& tensor, const Array& whole) {
  TensorImpl& impl = impl_of(tensor);
  if (impl.pending) impl.array.storage().acquire();
  impl.pending = nullptr;
  take_local(tensor, whole, local_value(tensor));
  local_value(tensor).storage().bump_version();
}

void make_sharded(const Tensor& tensor, Shard shard, Array gathered) {
  TensorImpl& impl = impl_of(tensor);
  impl.shard = std::make_unique<Shard>(std::move(shard));
  if (impl.pending) {
    apply(*std::exchange(impl.pending, nullptr), tensor, impl.shard->value);
  } else {
    take_local(tensor, impl.array, impl.shard->value);
  }
  rebind(impl, std::move(gathered));
}

void convert_in_place(const Tensor& tensor, DType dtype, Device device) {
  TensorImpl& impl = impl_of(tensor);
  if (dtype == tensor.dtype() && device == tensor.device()) return;
  check(tensor.is_leaf(), "to: only a leaf can change its dtype or device in place");
  check(!impl.shard && !(impl.origin.node && impl.origin.node->leaf->destination.defined()),
        "to: a parameter's dtype and device are fixed once it is wrapped; convert the model first");
  const Array converted = deferred_array(tensor.shape(), dtype, device);
  if (!impl.pending) {
    converted.storage().acquire();
    kernels::copy(impl.array, converted);
  }
  const Tensor grad = tensor.grad();
  rebind(impl, converted);
  if (grad.defined()) tensor.set_grad(grad);
}

}  // namespace shardgrad::detail
