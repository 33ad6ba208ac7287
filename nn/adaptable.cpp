#include "shardgrad/nn/adaptable.h"

#include "shardgrad/autograd/ops/elementwise.h"
#include "shardgrad/autograd/ops/random.h"
#include "shardgrad/autograd/tensor_impl.h"

namespace shardgrad::detail {

Tensor Adaptable::project(const Tensor& x, const Tensor& weight, const Tensor& bias,
                          Activation activation, std::optional<int> third) const {
  const Scoped own_product(in_layer_product, true);
  const auto rows = [&](const Tensor& all) {
    return third && all.defined() ? all.chunk(3)[*third] : all;
  };
  if (!low_rank_ || !low_rank_->a.defined()) return linear(x, rows(weight), rows(bias), activation);

  const auto& [a, b, scale, p] = *low_rank_;
  const Tensor frozen = linear(x, rows(weight), rows(bias));
  // The adapter of a 16-bit weight is float32, so its input is widened. Under autocast, `linear`
  // converts its operands itself.
  const Tensor input = dropout(modes().autocast ? x : x.to(a.dtype()), p, training());
  Tensor sum = (frozen + linear(linear(input, a) * scale, rows(b))).to(frozen.dtype());
  if (activation == Activation::none) return sum;
  return activation == Activation::relu ? relu(sum) : gelu(sum, "tanh");
}

}  // namespace shardgrad::detail
