#include "shardgrad/autograd/ops/support.h"

#include <array>
#include <cmath>

#include "shardgrad/autograd/split/positions.h"
#include "shardgrad/kernels/rounded_weights.h"

namespace shardgrad::detail {
namespace {

int kind(DType dtype) {
  if (dtype == boolean) return 0;
  return is_floating_point(dtype) ? 2 : 1;
}

}  // namespace

DType result_type(std::initializer_list<const Operand*> operands) {
  std::array<std::optional<DType>, 3> by_rank;
  for (const Operand* operand : operands) {
    const std::optional<Scalar>& scalar = operand->scalar();
    const DType dtype = scalar ? scalar->dtype() : operand->tensor().dtype();
    std::optional<DType>& slot = scalar ? by_rank[2] : by_rank[operand->tensor().dim() > 0 ? 0 : 1];
    slot = promote_types(slot.value_or(dtype), dtype);
  }
  DType result = boolean;
  for (const std::optional<DType>& dtype : by_rank) {
    if (dtype && kind(*dtype) > kind(result)) result = *dtype;
  }
  return result;
}

bool same_or_lower_kind(DType from, DType to) { return kind(from) <= kind(to); }

DType lowered(const Tensor& tensor) {
  const DType dtype = tensor.dtype();
  return compute_type(dtype) == float32 ? modes().autocast.value_or(dtype) : dtype;
}

DType widened(const Tensor& tensor) {
  return modes().autocast && compute_type(tensor.dtype()) == float32 ? float32 : tensor.dtype();
}

bool is_sharded(const Tensor& weight) {
  const TensorImpl& impl = impl_of(weight);
  return (impl.base ? *impl.base : impl).shard != nullptr;
}

Array weight_for_product(const Tensor& weight, DType dtype, bool trains) {
  // A sharded weight gets no kept copy, which would stay in memory after FSDP has freed the
  // gathered weight. For a weight that trains, a kept copy spares a GPU a launch, but on a CPU it
  // saves too little time to be worth its memory.
  if (!is_sharded(weight) && (!trains || weight.device().type == DeviceType::cuda))
    return kernels::rounded(array_of(weight), dtype);
  kernels::take_rounded(array_of(weight));
  return kernels::cast(array_of(weight), dtype);
}

void check_floating(const char* op, const Tensor& tensor) {
  check(is_floating_point(tensor.dtype()), "{}: needs a floating-point tensor, got {}", op,
        tensor.dtype());
}

void check_fits(const char* op, Scalar value, DType dtype) {
  if (is_floating_point(dtype) || dtype == boolean || (dtype == int64 && value.dtype() != float32))
    return;
  const double limit =
      std::ldexp(1, dtype == uint8 ? 8 : static_cast<int>(8 * element_size(dtype)) - 1);
  const auto number = value.as<double>();
  check(number >= -limit && number < limit, "{}: {} does not fit in {}", op, number, dtype);
}

Array index_array(const char* op, const Tensor& index) {
  check(kind(index.dtype()) == 1, "{}: indices must be integers, got {}", op, index.dtype());
  return kernels::cast(array_of(index), int64);
}

Shape distinct_dims(const char* op, const Dims& dims, std::int64_t count) {
  Shape wrapped;
  for (const std::int64_t dim : dims) {
    wrapped.push_back(wrap_dim(op, dim, std::max<std::int64_t>(count, 1)));
    check(std::ranges::count(wrapped, wrapped[-1]) == 1, "{}: dimension {} is listed twice", op,
          dim);
  }
  return count == 0 ? Shape() : wrapped;
}

Tensor whole_along(const Tensor& x, std::int64_t dim) {
  if (split::along(x, dim) == nullptr) return x;
  if (split::positions_of(x) == nullptr) return make_whole(x);
  if (split::is_along(x, dim)) return split::whole_positions(x);
  return split::with_positions(whole_along(split::untagged(x), dim), *split::of(x));
}

Array as_rows(const Array& array, std::int64_t trailing) {
  const auto* split = array.shape().end() - std::min(trailing, array.dim());
  return kernels::contiguous(array).view(
      {Shape(array.shape().begin(), split).numel(), Shape(split, array.shape().end()).numel()});
}

}  // namespace shardgrad::detail
