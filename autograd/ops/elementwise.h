#pragma once

#include <optional>
#include <string_view>

#include "shardgrad/autograd/tensor.h"

// Operands broadcast, and types promote, as in PyTorch.
namespace shardgrad {

/// a + b. As in all elementwise ops, the operands broadcast and their dtypes promote.
Tensor add(const Operand& a, const Operand& b);
/// a - b. Throws if both are bool.
Tensor sub(const Operand& a, const Operand& b);
/// The product of each pair of elements. `matmul` is the matrix product.
Tensor mul(const Operand& a, const Operand& b);
/// True division: integers give float32.
Tensor div(const Operand& a, const Operand& b);
/// `base` to the power `exponent`. An integer tensor to a negative whole number throws.
Tensor pow(const Operand& base, const Operand& exponent);
/// The larger of each pair of elements. Equal ones share the gradient.
Tensor maximum(const Operand& a, const Operand& b);
/// The smaller of each pair of elements. Equal ones share the gradient.
Tensor minimum(const Operand& a, const Operand& b);
/// `x` limited to the range from `min` to `max`, one of which may be left out. The gradient is 0
/// outside that range.
Tensor clamp(const Tensor& x, std::optional<Scalar> min, std::optional<Scalar> max = {});

/// -x. Throws for a bool tensor.
Tensor neg(const Tensor& x);
/// The absolute value, whose gradient at 0 is 0.
Tensor abs(const Tensor& x);
/// -1, 0 or 1, in the dtype of `x`. Its gradient is 0.
Tensor sign(const Tensor& x);
/// e to the power x. Integers give float32.
Tensor exp(const Tensor& x);
/// The natural logarithm. Integers give float32.
Tensor log(const Tensor& x);
/// log(1 + x), accurate for x near 0.
Tensor log1p(const Tensor& x);
/// The square root, which is NaN below 0. Integers give float32.
Tensor sqrt(const Tensor& x);
/// 1 / sqrt(x).
Tensor rsqrt(const Tensor& x);
/// The sine of an angle in radians.
Tensor sin(const Tensor& x);
/// The cosine of an angle in radians.
Tensor cos(const Tensor& x);

/// The hyperbolic tangent, between -1 and 1.
Tensor tanh(const Tensor& x);
/// 1 / (1 + exp(-x)).
Tensor sigmoid(const Tensor& x);
/// max(x, 0).
Tensor relu(const Tensor& x);
/// x sigmoid(x), also called swish.
Tensor silu(const Tensor& x);
/// x Φ(x), where Φ is the standard normal distribution function. `approximate` is "none", or "tanh"
/// for the approximation that GPT-2 uses.
Tensor gelu(const Tensor& x, std::string_view approximate = "none");

///@{
/// Compares each pair of elements, in their common dtype, and gives a bool tensor.
Tensor eq(const Operand& a, const Operand& b);
Tensor ne(const Operand& a, const Operand& b);
Tensor lt(const Operand& a, const Operand& b);
Tensor le(const Operand& a, const Operand& b);
Tensor gt(const Operand& a, const Operand& b);
Tensor ge(const Operand& a, const Operand& b);
///@}
/// A bool tensor that is true where `x` is NaN.
Tensor isnan(const Tensor& x);
/// A bool tensor that is true where `x` is neither infinite nor NaN.
Tensor isfinite(const Tensor& x);
///@{
/// Logic on tensors of any dtype, in which all but 0 counts as true. The result is a bool tensor.
Tensor logical_not(const Tensor& x);
Tensor logical_and(const Tensor& a, const Tensor& b);
Tensor logical_or(const Tensor& a, const Tensor& b);
///@}

/// `a` where the bool tensor `condition` is true, and `b` elsewhere. All three broadcast.
Tensor where(const Tensor& condition, const Operand& a, const Operand& b);
/// A copy of `x` with `value` where the bool tensor `mask` is true.
Tensor masked_fill(const Tensor& x, const Tensor& mask, Scalar value);
/// A copy with zeros above a diagonal of the last two dimensions. Diagonal 0 is the main one, and
/// positive ones lie above it.
Tensor tril(const Tensor& x, std::int64_t diagonal = 0);
/// A copy with zeros below a diagonal, which is counted as in `tril`.
Tensor triu(const Tensor& x, std::int64_t diagonal = 0);

///@{
/// Elementwise arithmetic, as by `add`, `sub`, `mul`, `div` and `neg`.
inline Tensor operator+(const Operand& a, const Operand& b) { return add(a, b); }
inline Tensor operator-(const Operand& a, const Operand& b) { return sub(a, b); }
inline Tensor operator*(const Operand& a, const Operand& b) { return mul(a, b); }
inline Tensor operator/(const Operand& a, const Operand& b) { return div(a, b); }
inline Tensor operator-(const Tensor& x) { return neg(x); }
///@}
///@{
/// Elementwise comparison, which gives a bool tensor. `allclose` compares whole tensors.
inline Tensor operator==(const Operand& a, const Operand& b) { return eq(a, b); }
inline Tensor operator!=(const Operand& a, const Operand& b) { return ne(a, b); }
inline Tensor operator<(const Operand& a, const Operand& b) { return lt(a, b); }
inline Tensor operator<=(const Operand& a, const Operand& b) { return le(a, b); }
inline Tensor operator>(const Operand& a, const Operand& b) { return gt(a, b); }
inline Tensor operator>=(const Operand& a, const Operand& b) { return ge(a, b); }
///@}
///@{
/// Elementwise not, and, or. They throw unless the tensors are bool.
Tensor operator~(const Tensor& x);
Tensor operator&(const Tensor& a, const Tensor& b);
Tensor operator|(const Tensor& a, const Tensor& b);
///@}

/// Functions on tensors, which can also be called without `ops::`.
namespace ops {

/// 1 / x. Integers give float32.
Tensor reciprocal(const Tensor& x);
/// exp(x) - 1, accurate for x near 0.
Tensor expm1(const Tensor& x);
/// The error function: 2 / sqrt(π) times the integral of exp(-t²) from 0 to x.
Tensor erf(const Tensor& x);
/// Rounds down, and keeps the dtype. Its gradient is 0.
Tensor floor(const Tensor& x);
/// Rounds up, and keeps the dtype. Its gradient is 0.
Tensor ceil(const Tensor& x);
/// Rounds to the nearest whole number, and keeps the dtype. Halves go to the even neighbour.
Tensor round(const Tensor& x);
///@{
/// Python's floor division and its remainder: the quotient is rounded down, so the remainder has
/// the sign of `b`. Dividing integers by 0 throws, and checking an integer divisor waits for a GPU.
Tensor floor_divide(const Operand& a, const Operand& b);
Tensor remainder(const Operand& a, const Operand& b);
///@}
/// Whether |a - b| <= atol + rtol |b| everywhere.
bool allclose(const Tensor& a, const Tensor& b, double rtol = 1e-5, double atol = 1e-8,
              bool equal_nan = false);

}  // namespace ops
using namespace ops;
}  // namespace shardgrad
