// A split dimension of the result stays split, and a split inner dimension gives each rank a term
// of a sum. With the weights of two layers split in those two ways, this is Megatron-LM.

#include "shardgrad/autograd/ops/elementwise.h"
#include "shardgrad/autograd/split/rules.h"

namespace shardgrad::detail::split {
namespace {

/// As opposed to a tensor that was computed from one.
bool is_layer_weight(const Tensor& weight) {
  const TensorImpl& impl = impl_of(weight);
  return is_split(weight) && (impl.base ? *impl.base : impl).placement;
}

}  // namespace

Tensor matmul(const Tensor& a, const Tensor& b) {
  const std::int64_t a_inner = a.dim() - 1;
  const std::int64_t b_inner = std::max<std::int64_t>(b.dim() - 2, 0);
  // The result has no dimension for a vector, so those of the other side move up.
  const Shape a_fates =
      b.dim() == 1 ? without(a, a_inner, summed) : kept_except(a, a_inner, a_inner + 1, summed);
  const Shape b_fates =
      a.dim() == 1 ? without(b, b_inner, summed) : kept_except(b, b_inner, b_inner + 1, summed);
  const Local own("matmul", {{b, b_fates}, {a, a_fates}});
  return own.result(shardgrad::matmul(own[1], own[0]));
}

Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias, Activation activation) {
  check(weight.dim() == 2, "linear: the weight must be a matrix, got {}", weight.shape());
  check(!bias.defined() || bias.dim() == 1, "linear: the bias must be a vector");
  std::vector<Input> inputs{{weight, {-1, summed}},
                            {x, kept_except(x, x.dim() - 1, x.dim(), summed)}};
  const Sum kind = is_layer_weight(weight) ? Sum::final : Sum::repeatable;
  if (!(is_split(weight) ? is_along(weight, 1) : is_along(x, -1))) {
    inputs.push_back({bias, {-1}});
    const Local own("linear", inputs, kind);
    return own.result(shardgrad::linear(own[1], own[0], own[2], activation));
  }
  const Local own("linear", inputs, kind);
  Tensor sum = own.result(shardgrad::linear(own[1], own[0]));
  if (bias.defined()) sum = (sum + make_whole(bias)).to(sum.dtype());  // so that it counts once
  if (activation == Activation::none) return sum;
  return activation == Activation::relu ? relu(sum) : gelu(sum, "tanh");
}

Tensor linear_as_layer(const Tensor& x, const Tensor& weight, const Tensor& bias,
                       Activation activation) {
  const Tensor result = split::linear(x, weight, bias, activation);
  return is_layer_weight(weight) && of(weight)->whole_products ? make_whole(result) : result;
}

}  // namespace shardgrad::detail::split
