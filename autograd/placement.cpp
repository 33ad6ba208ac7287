#include "shardgrad/autograd/placement.h"

#include "shardgrad/autograd/tensor_impl.h"
#include "shardgrad/core/random.h"

namespace shardgrad::detail {
namespace {

/// Calls `body(run, its elements in local)` for each run that this rank owns.
void for_each_run(const Tensor& tensor, const Array& local, const auto& body) {
  const Array flat = local.flat();
  std::int64_t offset = 0;
  for (const Run& run : placement_of(tensor).runs) {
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
    if (recipe.source) return recipe.source(run, part);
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

/// The runs that hold `count` of a rank's elements, from its `first`.
std::vector<Run> narrowed(const std::vector<Run>& runs, std::int64_t first, std::int64_t count) {
  std::vector<Run> kept;
  std::int64_t start = 0;
  for (const Run& run : runs) {
    const std::int64_t from = std::max(first, start);
    const std::int64_t to = std::min(first + count, start + run.count);
    if (from < to) kept.push_back({run.first + from - start, to - from});
    start += run.count;
  }
  return kept;
}

void rebind(TensorImpl& impl, Array array) {
  impl.array = std::move(array);
  if (!impl.origin.node) return;
  Port& port = impl.origin.node->outputs[0];
  port.shape = impl.array.shape();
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

Tensor lazy_tensor(const Shape& shape, DType dtype, std::function<void(Run, const Array&)> source) {
  Tensor tensor = wrap(deferred_array(shape, dtype, cpu));
  impl_of(tensor).pending = std::make_unique<Initializer>(Initializer{.source = std::move(source)});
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
  if (initializer.distribution && source_of(impl_of(tensor)) != Source::parameters)
    impl_of(tensor).source = Source::drawn;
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

const Placement* find_placement(const Tensor& tensor) { return impl_of(tensor).placement.get(); }

Placement placement_of(const Tensor& tensor) {
  const Placement* placement = find_placement(tensor);
  return placement != nullptr ? *placement : Placement{tensor.shape(), {{0, tensor.numel()}}};
}

Shape whole_shape(const Tensor& tensor) {
  const Placement* placement = find_placement(tensor);
  return placement != nullptr ? placement->shape : tensor.shape();
}

bool is_elsewhere(const Tensor& tensor) {
  const Placement* placement = find_placement(tensor);
  return placement != nullptr && placement->elsewhere;
}

void set_placement(const Tensor& tensor, Placement placement) {
  impl_of(tensor).placement = std::make_shared<const Placement>(std::move(placement));
}

Tensor placed_like(const Tensor& tensor, const Array& local) {
  if (find_placement(tensor) == nullptr) return wrap(local);
  Tensor placed = wrap(
      Array::released(whole_shape(tensor), local.dtype(), local.device(),
                      "a tensor of a sharded state dict was read; use local() or full_tensor()"));
  impl_of(placed).placement = impl_of(tensor).placement;
  impl_of(placed).shard = std::make_unique<Shard>(Shard{local});
  return placed;
}

void take_local(const Tensor& tensor, const Tensor& whole, const Array& local) {
  const TensorImpl& source = impl_of(whole);
  if (source.pending && source.pending->source) return apply(*source.pending, tensor, local);
  if (source.placement && source.placement->runs == placement_of(tensor).runs)
    return kernels::copy(kernels::reshape(local_value(whole), local.shape()), local);
  check(whole.shape() == whole.full_shape(),
        "a tensor of shape {} is divided among the ranks in another way than the one that it is "
        "loaded into; gather it first, with full_tensor()",
        whole.full_shape());
  if (find_placement(tensor) == nullptr) return kernels::copy(array_of(whole), local);
  const Array flat = kernels::reshape(array_of(whole), {whole.numel()});
  for_each_run(tensor, local, [&](Run run, const Array& part) {
    kernels::copy(flat.narrow(0, run.first, run.count), part);
  });
}

Array assemble(const Tensor& tensor, const Array& local) {
  const Placement* placement = find_placement(tensor);
  if (placement == nullptr) return local;
  // Each group joins its ranks' values, and their lists of the runs that those values fill.
  const std::int64_t own_runs = placement->duplicate ? 0 : std::ssize(placement->runs);
  Array runs({2 * own_runs}, int64, cpu);
  std::ranges::copy(std::as_bytes(std::span(placement->runs).first(own_runs)),
                    runs.bytes().begin());
  Array values = local.flat().narrow(0, 0, placement->duplicate ? 0 : local.numel());
  for (const auto& group : placement->groups) {
    runs = group->gather_unequal(runs, "the layout of sharded state");
    values = group->gather_unequal(values, "sharded state");
  }
  check(values.numel() == placement->shape.numel(),
        "full_tensor: the ranks hold {} elements of a tensor of shape {}", values.numel(),
        placement->shape);
  const std::span all(reinterpret_cast<const Run*>(runs.bytes().data()), runs.numel() / 2);
  if (std::ranges::is_sorted(all, {}, &Run::first)) return values.view(placement->shape);
  const Array whole(values.shape(), values.dtype(), values.device());
  std::int64_t offset = 0;
  for (const Run& run : all) {
    kernels::copy(values.narrow(0, offset, run.count), whole.narrow(0, run.first, run.count));
    offset += run.count;
  }
  return whole.view(placement->shape);
}

void assign(const Tensor& tensor, const Tensor& whole) {
  TensorImpl& impl = impl_of(tensor);
  if (tensor.is_same(whole)) return;
  if (impl.pending) impl.array.storage().acquire();
  impl.pending = nullptr;
  take_local(tensor, whole, local_value(tensor));
  local_value(tensor).storage().bump_version();
}

void make_split(const Tensor& tensor, Placement placement, const Shape& part) {
  TensorImpl& impl = impl_of(tensor);
  const Array own = deferred_array(part, tensor.dtype(), tensor.device());
  own.storage().classify(MemoryKind::weights);
  set_placement(tensor, std::move(placement));
  if (!impl.pending) {
    own.storage().acquire();
    take_local(tensor, wrap(impl.array), own);
  }
  rebind(impl, own);
}

void make_sharded(const Tensor& tensor, std::int64_t first, const Array& value,
                  std::shared_ptr<ShardGroup> group, Array gathered) {
  TensorImpl& impl = impl_of(tensor);
  Placement placement = placement_of(tensor);
  placement.runs = narrowed(placement.runs, first, value.numel());
  placement.groups.insert(placement.groups.begin(), std::move(group));
  set_placement(tensor, std::move(placement));
  impl.shard = std::make_unique<Shard>(Shard{value});
  if (impl.pending) {
    apply(*std::exchange(impl.pending, nullptr), tensor, value);
  } else {
    kernels::copy(kernels::reshape(impl.array, {tensor.numel()}).narrow(0, first, value.numel()),
                  value);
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
  converted.storage().classify(impl.array.storage().kind());
  if (!impl.pending) {
    converted.storage().acquire();
    kernels::copy(impl.array, converted);
  }
  const Tensor grad = tensor.grad();
  rebind(impl, converted);
  if (grad.defined()) tensor.set_grad(grad);
}

}  // namespace shardgrad::detail
