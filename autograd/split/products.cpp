// Matrix products of split tensors. If an outer dimension is split, so is the result. If the inner
// dimension is split, each rank computes one term of a sum. A layer of the first kind ("split by
// columns") followed by one of the second ("split by rows") is Megatron-LM's tensor parallelism.

#include "shardgrad/autograd/kept_results.h"
#include "shardgrad/autograd/ops/elementwise.h"
#include "shardgrad/autograd/ops/support.h"
#include "shardgrad/autograd/split/parts.h"
#include "shardgrad/autograd/split/rules.h"

namespace shardgrad::detail::split {
namespace {

/// Whether this is a split parameter or a view of one, and not a tensor computed from one.
bool is_layer_weight(const Tensor& weight) {
  const TensorImpl& impl = impl_of(weight);
  return is_split(weight) && (impl.base ? *impl.base : impl).placement;
}

// Sequence parallelism replaces each all-reduce around a pair of layers by its two halves: a gather
// of the positions before the first layer, and a reduce-scatter after the second.

/// A layer that is split by columns, for an `x` whose positions the same ranks have split.
Tensor linear_of_gathered(const Tensor& x, const Tensor& weight, const Tensor& bias,
                          Activation activation) {
  const Tag tag{of(x)->group, of(x)->dim, of(x)->cut};
  const Tensor part = untagged(x).to(lowered(x));
  PureOp op("gather_positions", {part});
  const Tensor whole =
      op.finish(wrap(gather_parts(array_of(part), tag)), [tag](autograd::Backward& back) {
        sum_parts(array_of(back.grad()), tag, grad_sink(back, 0));
      });

  // The product would save all positions of its input for backward. This hook saves only this
  // rank's positions, and gathers them again in backward.
  const PackHook* outer = modes().pack;
  const SavedTensorHooks hooks([&](const Tensor& saved) {
    const bool is_whole = &array_of(saved).storage() == &array_of(whole).storage();
    return [is_whole, tag, shape = saved.shape(), own = Saved(is_whole ? part : saved, outer)] {
      const Tensor values = own.unpack("linear");
      return is_whole ? wrap(gather_parts(array_of(values), tag).view(shape)) : values;
    };
  });
  const Local own("linear", {{weight, {-1, summed}}, {bias, {-1}}}, Sum::final);
  return own.result(shardgrad::linear(whole, own[0], own[1], activation));
}

/// The sum of the ranks' terms, of which each rank gets only its positions.
Tensor add_terms_by_position(const Tensor& term, const Group& group, std::int64_t dim) {
  const Tag tag = positions_tag(Tag::Kind::sequence, group, term.dim() + dim, term.size(dim));
  PureOp op("sum_positions", {term});
  const ResultKeeper keeper(op);
  Shape shape = term.shape();
  shape[dim] = tag.cut.size_on(group->rank());
  const Array sums = keeper.allocate(shape, term.dtype(), term.device());
  if (keeper.must_compute()) sum_parts(array_of(term), tag, {sums});
  const auto backward = [tag](autograd::Backward& back) {
    back.add_grad(0, wrap(gather_parts(array_of(back.grad()), tag)));
  };
  return with_positions(op.finish(wrap(sums), backward), tag);
}

/// x weightᵀ, where one of the two is split along the features that are summed over.
Tensor summed_product(const Local& own, const Tensor& weight) {
  const Tensor term = shardgrad::linear(own[1], own[0]);
  if (!is_layer_weight(weight) || own.fate() != summed) return own.result(term);
  forget_result(term);  // a selective checkpoint keeps the sum over ranks instead
  const Tag& tag = *of(weight);
  const std::optional<std::int64_t> dim = tag.products_split_along;
  return dim && term.dim() >= -*dim && term.size(*dim) >= tag.group->size()
             ? add_terms_by_position(term, tag.group, *dim)
             : own.result(term);
}

}  // namespace

Sum sum_around(const Tensor& weight) {
  return is_layer_weight(weight) ? Sum::final : Sum::repeatable;
}

Tensor matmul(const Tensor& a, const Tensor& b) {
  const std::int64_t a_inner = a.dim() - 1;
  const std::int64_t b_inner = std::max<std::int64_t>(b.dim() - 2, 0);
  // A vector operand adds no dimension to the result, so the other operand's dimensions end up one
  // place nearer the end.
  const Shape a_fates =
      b.dim() == 1 ? without(a, a_inner, summed) : kept_except(a, a_inner, a_inner + 1, summed);
  const Shape b_fates =
      a.dim() == 1 ? without(b, b_inner, summed) : kept_except(b, b_inner, b_inner + 1, summed);
  // In attention that a program writes itself, the queries stay split and the keys are gathered.
  if (positions_of(a) != nullptr) {
    const Local own("matmul", {{a, a_fates}, {b, b_fates}});
    return own.result(shardgrad::matmul(own[0], own[1]));
  }
  const Local own("matmul", {{b, b_fates}, {a, a_fates}});
  return own.result(shardgrad::matmul(own[1], own[0]));
}

Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias, Activation activation) {
  check(weight.dim() == 2, "linear: the weight must be a matrix, got {}", weight.shape());
  check(!bias.defined() || bias.dim() == 1, "linear: the bias must be a vector");
  if (positions_of(weight) != nullptr || positions_of(bias) != nullptr)
    return split::linear(x, whole_positions(weight), whole_positions(bias), activation);
  if (in_context(x)) {
    const Local own(
        "linear", {{x, kept_except(x, x.dim() - 1, x.dim(), mixed)}, all_of(weight), all_of(bias)});
    return own.result(split::linear(own[0], own[1], own[2], activation));
  }
  if (positions_of(x) != nullptr && is_layer_weight(weight) && is_along(weight, 0) &&
      of(weight)->cut.size() > 1 && of(weight)->group == of(x)->group)
    return linear_of_gathered(x, weight, bias, activation);

  std::vector<Input> inputs{{weight, {-1, summed}},
                            {x, kept_except(x, x.dim() - 1, x.dim(), summed)}};
  // A weight whose split dimension has size 1 is gathered, as for broadcasting. The split of x then
  // decides whether the product is a sum over ranks.
  const bool weight_decides = is_split(weight) && of(weight)->cut.size() > 1;
  if (!(weight_decides ? is_along(weight, 1) : is_along(x, -1))) {
    inputs.push_back({bias, {-1}});
    const Local own("linear", inputs, sum_around(weight));
    return own.result(shardgrad::linear(own[1], own[0], own[2], activation));
  }
  Tensor sum = summed_product({"linear", inputs, sum_around(weight)}, weight);
  if (bias.defined()) sum = (sum + make_whole(bias)).to(sum.dtype());  // once, after the sum
  if (activation == Activation::none) return sum;
  return activation == Activation::relu ? relu(sum) : gelu(sum, "tanh");
}

Tensor linear_as_layer(const Tensor& x, const Tensor& weight, const Tensor& bias,
                       Activation activation) {
  const Tensor result = split::linear(x, weight, bias, activation);
  return is_layer_weight(weight) && of(weight)->whole_products ? whole_along(result, -1) : result;
}

}  // namespace shardgrad::detail::split
