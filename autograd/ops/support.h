#pragma once

#include <initializer_list>

#include "shardgrad/autograd/tensor_impl.h"

// Argument rules that several ops share.
namespace shardgrad::detail {

/// An op whose backward never writes to the gradient that it gets, which saves a copy. Its inputs
/// must have no tags, so the caller applies the rules of split/rules.h first.
class [[nodiscard]] PureOp : public autograd::Op {
 public:
  PureOp(std::string_view name, std::span<const Tensor> inputs) : Op(name, inputs) {
    Access::make_pure(*this);
  }
  PureOp(std::string_view name, std::initializer_list<Tensor> inputs)
      : PureOp(name, std::span(inputs.begin(), inputs.size())) {}
};

/// For ops such as `expand` and `cat`, which can give each sample a copy of a parameter. Dropout
/// must then no longer treat the result as one tensor for all samples.
inline Tensor maybe_per_sample(Tensor x) {
  if (source_of(impl_of(x)) == Source::parameters) impl_of(x).source = Source::other;
  return x;
}

/// PyTorch's promotion: tensors with dimensions outrank those without, which outrank numbers,
/// unless the lower rank brings a higher kind (bool, integer, floating).
DType result_type(std::initializer_list<const Operand*> operands);

/// Whether a value of type `from` may be written to `to` without changing kind.
bool same_or_lower_kind(DType from, DType to);

/// Under autocast, the dtype in which products take this tensor; otherwise its own.
DType lowered(const Tensor& tensor);
/// Under autocast, float32 for a 16-bit tensor; otherwise its own dtype.
DType widened(const Tensor& tensor);

/// Whether FSDP holds this weight, or the one of which it is a view.
bool is_sharded(const Tensor& weight);
/// The weight converted to the dtype of a product. Where it pays, the converted copy is kept for
/// the next call (see kernels/rounded_weights.h).
Array weight_for_product(const Tensor& weight, DType dtype, bool trains);

/// The next random numbers for an array of `shape`. `meets` is the tensor that they will be applied
/// to, or undefined. Its `Source` says whether each sample needs numbers of its own.
RandomKey numbers_for(const Shape& shape, const Tensor& meets);

void check_floating(const char* op, const Tensor& tensor);
/// Refuses a number that an integer type cannot hold.
void check_fits(const char* op, Scalar value, DType dtype);
/// An integer tensor's elements as int64.
Array index_array(const char* op, const Tensor& index);

/// As `wrap_dim`, but a scalar counts as having one dimension.
inline std::int64_t wrap_dim_of(const char* op, std::int64_t dim, const Tensor& tensor) {
  return wrap_dim(op, dim, std::max<std::int64_t>(tensor.dim(), 1));
}

/// `dims` as `wrap_dim` gives them. A scalar accepts 0 and -1, and gets an empty list.
Shape distinct_dims(const char* op, const Dims& dims, std::int64_t count);
/// Gathers `x` if it is split along `dim`, so that sizes and indices there refer to the whole.
Tensor whole_along(const Tensor& x, std::int64_t dim);
/// `gather` as a part of `op`, whose name its errors have.
Tensor gather_for(const char* op, const Tensor& x, std::int64_t dim, const Tensor& index);

/// The elements as a contiguous matrix whose rows are the last `trailing` dimensions.
Array as_rows(const Array& array, std::int64_t trailing = 1);

/// Memory for a result shaped like `input`: the input's own memory, if nothing else refers to it.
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
