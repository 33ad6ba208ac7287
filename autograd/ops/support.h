#pragma once

#include <initializer_list>

#include "shardgrad/autograd/tensor_impl.h"

// Argument rules that several ops share.
namespace shardgrad::detail {

/// PyTorch's promotion: tensors with dimensions outrank those without, which outrank numbers,
/// unless the lower rank brings a higher kind (bool, integer, floating).
DType result_type(std::initializer_list<const Operand*> operands);

/// Whether a value of type `from` may be written to `to` without changing kind.
bool same_or_lower_kind(DType from, DType to);

/// Under autocast, the dtype in which products take this tensor; otherwise its own.
DType lowered(const Tensor& tensor);
/// Under autocast, float32 for a 16-bit tensor; otherwise its own dtype.
DType widened(const Tensor& tensor);

void check_floating(const char* op, const Tensor& tensor);
/// Refuses a number that an integer type cannot hold.
void check_fits(const char* op, Scalar value, DType dtype);
/// An integer tensor's elements as int64.
Array index_array(const char* op, const Tensor& index);

/// As `wrap_dim`, but a scalar counts as having one dimension.
inline std::int64_t wrap_dim_of(const char* op, std::int64_t dim, const Tensor& tensor) {
  return wrap_dim(op, dim, std::max<std::int64_t>(tensor.dim(), 1));
}

/// The elements as a contiguous matrix whose rows are the last `trailing` dimensions.
Array as_rows(const Array& array, std::int64_t trailing = 1);

/// Memory for a result that is shaped like `input`: its own, if nothing else can see that.
inline Array reuse_or_allocate(const Array& input) {
  if (input.sole_owner() && input.is_contiguous()) return input;
  return {input.shape(), input.dtype(), input.device()};
}

/// Marks a view of an op's temporary as a tensor of its own, which may be written in place.
inline Tensor as_result(Tensor view) {
  impl_of(view).base = nullptr;
  return view;
}

inline kernels::Operand kernel_operand(const Operand& operand) {
  const std::optional<Scalar>& scalar = operand.scalar();
  return scalar ? kernels::Operand(*scalar) : kernels::Operand(array_of(operand.tensor()));
}

}  // namespace shardgrad::detail
