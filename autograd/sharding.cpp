#include "shardgrad/autograd/sharding.h"

#include "shardgrad/autograd/tensor_impl.h"

namespace shardgrad {

using namespace detail;

Tensor ops::state_like(const Tensor& parameter, std::optional<DType> dtype) {
  const Array& local = local_value(parameter);
  const Array state =
      kernels::zeros(local.shape(), dtype.value_or(compute_type(local.dtype())), local.device());
  state.storage().classify(MemoryKind::optimizer);
  return placed_like(parameter, state);
}

void ops::load_state(const StateDict& state, const StateDict& saved) {
  for (const auto& [name, tensor] : saved)
    check(state.contains(name), "load_state: there is no use for '{}'", name);
  for (const auto& [name, tensor] : state) {
    check(saved.contains(name), "load_state: the saved state lacks '{}'", name);
    check(saved.at(name).full_shape() == tensor.full_shape(),
          "load_state: '{}' is {} but should be {}", name, saved.at(name).full_shape(),
          tensor.full_shape());
  }
  for (const auto& [name, tensor] : state) assign(tensor, saved.at(name));
}

StateDict ops::snapshot(StateDict state) {
  for (auto& [name, tensor] : state) {
    const Array& local = local_value(tensor);
    tensor = placed_like(tensor, kernels::clone(local, local.dtype()));
  }
  return state;
}

const void* sharding::identity(const Tensor& tensor) { return &impl_of(tensor); }

bool sharding::shares_memory(const Tensor& a, const Tensor& b) {
  return &impl_of(a).array.storage() == &impl_of(b).array.storage();
}

void sharding::count_as(const Tensor& tensor, MemoryKind kind) {
  impl_of(tensor).array.storage().classify(kind);
  // Forget that the first values were a random draw: from now on the tensor counts as a parameter.
  if (kind == MemoryKind::weights) impl_of(tensor).source = detail::Source::unknown;
}

bool sharding::is_elsewhere(const Tensor& tensor) { return detail::is_elsewhere(tensor); }

bool sharding::is_tied(const Tensor& tensor) {
  const Placement* placement = find_placement(tensor);
  return placement != nullptr && placement->tied;
}

bool sharding::is_split_unevenly(const Tensor& tensor) {
  const Placement* placement = find_placement(tensor);
  // A tensor-parallel split comes before any other, so its group is the last.
  return placement != nullptr && tensor.shape() != placement->shape &&
         tensor.numel() * placement->groups.back()->size() != placement->shape.numel();
}

Tensor sharding::placed_like(const Tensor& parameter, const Tensor& local) {
  check(local.shape() == local_value(parameter).shape(),
        "placed_like: this rank's part of the parameter is {}, got {}",
        local_value(parameter).shape(), local.shape());
  check(local.is_contiguous() || find_placement(parameter) == nullptr,
        "placed_like: needs a contiguous part, got strides {}", local.strides());
  return detail::placed_like(parameter, array_of(local));
}

void sharding::assign(const Tensor& tensor, const Tensor& whole) {
  check(whole.full_shape() == tensor.full_shape(), "assign: shapes differ: {} and {}",
        tensor.full_shape(), whole.full_shape());
  detail::assign(tensor, whole);
}

void sharding::set_local(const Tensor& parameter, const Tensor& values) {
  const Array& local = local_value(parameter);
  check(broadcasts_to(values.shape(), local.shape()),
        "set_local: this rank's part of the parameter is {}, got {}", local.shape(),
        values.shape());
  if (!local.same_view(array_of(values))) kernels::copy(array_of(values), local);
  local.storage().bump_version();
}

void sharding::convert(const Tensor& tensor, DType dtype, Device device) {
  convert_in_place(tensor, dtype, device);
}

void sharding::take_over_gradient(const Tensor& parameter, GradientCallbacks callbacks) {
  check(!is_taken_over(parameter), "take_over_gradient: another strategy has this parameter");
  Leaf& leaf = leaf_of("take_over_gradient", parameter);
  leaf.after_averaging = std::exchange(leaf.after_accumulation, {});
  leaf.before_write = std::move(callbacks.before_write);
  if (callbacks.accumulated) leaf.after_accumulation.add(std::move(callbacks.accumulated));
}

void sharding::run_gradient_hooks(const Tensor& parameter) {
  if (!is_taken_over(parameter)) return;
  leaf_of("run_gradient_hooks", parameter).after_averaging->for_each([](const auto& hook) {
    const TraceScope span("post-accumulation hook", "hook");
    hook();
  });
}

bool sharding::is_taken_over(const Tensor& parameter) {
  const auto& node = impl_of(parameter).origin.node;
  return node && node->leaf && node->leaf->after_averaging;
}

}  // namespace shardgrad
