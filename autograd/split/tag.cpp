// Reading and setting tags, and the differentiable collectives. Start at `enter` and `add_terms`,
// which mirror each other: one all-reduces in backward, and the other in forward.

#include "shardgrad/autograd/split/tag.h"

#include <algorithm>

#include "shardgrad/autograd/kept_results.h"
#include "shardgrad/autograd/ops/creation.h"
#include "shardgrad/autograd/ops/elementwise.h"
#include "shardgrad/autograd/ops/indexing.h"
#include "shardgrad/autograd/ops/support.h"
#include "shardgrad/autograd/split/parts.h"
#include "shardgrad/autograd/split/positions.h"

namespace shardgrad {
namespace detail::split {
namespace {

Tensor summed_over(const Group& group, const Tensor& term) {
  Tensor sum = term.clone();
  group->sum_over_ranks(array_of(sum));
  return sum;
}

/// Whether every path from `x` back to a leaf passes a sum over `group` that the program wrote.
bool is_summed_by_hand(const Tensor& x, const ShardGroup& group) {
  std::vector<const Node*> nodes{impl_of(x).origin.node.get()};
  for (std::size_t i = 0; i < nodes.size(); ++i) {
    const Node& node = *nodes[i];
    if (node.backward_sums_over && *node.backward_sums_over == group.members()) continue;
    if (node.backward_sums_over || node.leaf || features_in(node.outputs[0].split.get()) != nullptr)
      return false;
    for (const Edge& input : node.inputs) {
      if (input.node && std::ranges::count(nodes, input.node.get()) == 0)
        nodes.push_back(input.node.get());
    }
  }
  return true;
}

/// `fit_gradient` for a tensor of `shape` whose positions are whole, as those of `grad` are.
Tensor fit_features(const Tensor& grad, const Shape& shape, const Tag* to) {
  const Tag* from = of(grad);
  const std::int64_t extra_dims = grad.dim() - shape.size();
  if (from != nullptr && to == nullptr) {
    const std::int64_t size = from->dim < extra_dims ? 1 : shape[from->dim - extra_dims];
    if (size == from->cut.size()) return make_whole(grad);
    // Every rank's part adds to an input that was broadcast along the split dimension.
    return size == 1 ? grad.sum(from->dim, true) : untagged(grad);
  }
  if (to == nullptr) return grad;
  const std::int64_t dim = to->dim + extra_dims;
  if (from != nullptr && from->dim == dim && from->cuts_like(*to)) return untagged(grad);
  const Tensor whole = untagged(make_whole(grad));
  return whole.size(dim) == to->cut.size() ? own_places(whole, dim, *to) : whole;
}

/// `fit_gradient` for a tensor with the tag `to`, whose `shape()` is `shape`.
Tensor fit_positions(const Tensor& grad, Shape shape, const Tag* to) {
  const std::int64_t extra_dims = grad.dim() - shape.size();
  const Tag* from = positions_of(grad);
  if (from != nullptr && from->cut.size() != 1 &&
      (from->dim < extra_dims || whole_shape(shape, to)[from->dim - extra_dims] == 1))
    return fit_positions(grad.sum(from->dim, true), shape, to);
  if (to == nullptr || !to->of_positions()) return fit_features(whole_positions(grad), shape, to);
  const std::int64_t dim = to->dim + extra_dims;
  const Tensor part = positions_part("backward", grad, dim, *to);
  shape[to->dim] = to->cut.size_on(to->group->rank());
  return fit_positions(part, shape, to->inner.get());
}

}  // namespace

const Tag* of(const Tensor& x) {
  const Tag* tag = x.defined() ? impl_of(x).tag.get() : nullptr;
  return tag != nullptr && tag->dim >= 0 ? tag : nullptr;
}

bool is_along(const Tensor& x, std::int64_t dim) {
  return of(x) != nullptr && of(x)->dim == (dim < 0 ? dim + x.dim() : dim);
}

const Tag* along(const Tensor& x, std::int64_t dim) {
  const Tag* tag = of(x);
  while (tag != nullptr && tag->dim != (dim < 0 ? dim + x.dim() : dim)) tag = tag->inner.get();
  return tag;
}

const Tag* positions_of(const Tensor& x) {
  return of(x) != nullptr && of(x)->of_positions() ? of(x) : nullptr;
}

const Tag* features_in(const Tag* tag) {
  while (tag != nullptr && tag->of_positions()) tag = tag->inner.get();
  return tag != nullptr && tag->dim >= 0 ? tag : nullptr;
}

bool in_context(const Tensor& x) { return of(x) != nullptr && of(x)->kind == Tag::Kind::context; }

std::shared_ptr<const Tag> splits_of(const Tensor& x) {
  const Tag* tag = of(x);
  if (tag == nullptr) return nullptr;
  if (!tag->inner || tag->inner->dim >= 0) return impl_of(x).tag;
  auto outer = std::make_shared<Tag>(*tag);
  outer->inner = nullptr;
  return outer;
}

Shape whole_shape(const Tensor& x) { return whole_shape(x.shape(), of(x)); }

Shape whole_shape(Shape part, const Tag* tag) {
  if (tag == nullptr || tag->dim < 0) return part;
  part = whole_shape(part, tag->inner.get());
  part[tag->dim] = tag->cut.size();
  return part;
}

void refuse(std::string_view op, const Tensor& x, std::string_view what) {
  fail(
      "{}: cannot {}: dimension {} of {} is split over {} ranks; pass make_whole(x) for all of "
      "it{}",
      op, what, of(x)->dim, whole_shape(x), of(x)->group->size(),
      of(x)->of_positions() ? ", and split_like to go on"
                            : ", or own_part(x) for this rank's part");
}

Tensor with_tag(Tensor x, std::shared_ptr<const Tag> tag) {
  TensorImpl& impl = impl_of(x);
  impl.tag = std::move(tag);
  if (impl.origin.node && of(x) != nullptr)
    impl.origin.node->outputs[impl.origin.output].split = splits_of(x);
  return x;
}

void mark_port(const Tensor& x) {
  const Edge& origin = impl_of(x).origin;
  // `untagged(x)` shares the port of `x` but has only the inner tag, so a port that already has a
  // split must not be overwritten.
  if (origin.node && !origin.node->outputs[origin.output].split)
    origin.node->outputs[origin.output].split = splits_of(x);
}

Tensor with_split(Tensor x, const Group& group, std::int64_t dim, const Cut& cut) {
  return with_tag(std::move(x), std::make_shared<Tag>(Tag{group, dim, cut}));
}

Tensor with_term(const Tensor& x, const Group& group, Tensor term) {
  return with_tag(x, std::make_shared<Tag>(Tag{.group = group, .term = std::move(term)}));
}

void share_split(const Tensor& view, TensorImpl& base) {
  const Tag* tag = positions_of(view) == nullptr ? of(view) : nullptr;
  for (std::int64_t dim = base.array.dim() - 1; tag != nullptr && !base.tag && dim >= 0; --dim) {
    if (base.array.size(dim) == view.size(tag->dim) &&
        base.array.stride(dim) == view.strides()[tag->dim])
      base.tag = std::make_shared<Tag>(Tag{tag->group, dim, tag->cut});
  }
}

Tensor untagged(const Tensor& x) {
  if (!tagged(x)) return x;
  const TensorImpl& source = impl_of(x);
  mark_port(x);
  Tensor alias = wrap(held_array(x));
  TensorImpl& impl = impl_of(alias);
  impl.origin = source.origin;
  impl.requires_grad = source.requires_grad;
  impl.base = source.base ? source.base : Access::pointer(x);
  impl.rewrites = source.rewrites;
  impl.source = source_of(source);
  impl.tag = source.tag->inner;
  return alias;
}

bool includes(const std::vector<int>& members, const ShardGroup& group) {
  return std::ranges::all_of(group.members(),
                             [&](int rank) { return std::ranges::count(members, rank) > 0; });
}

Tensor enter(const Tensor& x, const Group& group, Sum sum) {
  if (!x.requires_grad() || !is_grad_enabled()) return x;
  if (sum == Sum::repeatable && is_summed_by_hand(x, *group)) return x;
  PureOp op("enter_parallel", {x});
  return op.finish(x, [group, sum](autograd::Backward& back) {
    const Tensor grad = summed_over(group, back.grad());
    back.add_grad(0, sum == Sum::final ? grad : with_term(grad, group, {}));
  });
}

Tensor add_terms(const Tensor& term, const Group& group, Sum sum) {
  if (tagged(term))
    return beneath(term, [&](const Tensor& own) { return add_terms(own, group, sum); });
  PureOp op("sum_parallel", {term});
  const ResultKeeper keeper(op);
  const Array sums = keeper.allocate(term.shape(), term.dtype(), term.device());
  if (keeper.must_compute()) {
    kernels::copy(array_of(term), sums);
    group->sum_over_ranks(sums);
  }
  Tensor total =
      op.finish(wrap(sums), [](autograd::Backward& back) { back.add_grad(0, back.grad()); });
  note_collective(total);
  return sum == Sum::final ? total : with_term(total, group, term);
}

Tensor own_places(const Tensor& whole, std::int64_t dim, const Tag& tag) {
  const int rank = tag.group->rank();
  if (!tag.cut.in_rank_order())
    return index_select(whole, dim, from_data(tag.cut.places_of(rank)).to(whole.device()));
  return whole.slice(dim, tag.cut.first_of(rank), tag.cut.first_of(rank + 1));
}

Tensor gathered(const Tensor& part, const Tag& tag) {
  PureOp op("make_whole", {part});
  return op.finish(wrap(gather_parts(array_of(part), tag)),
                   [split = Tag{tag.group, tag.dim, tag.cut}](autograd::Backward& back) {
                     back.add_grad(0, own_places(back.grad(), split.dim, split));
                   });
}

Tensor part_beside(const Tensor& x, std::int64_t dim, const Tag& tag, Sum sum) {
  if (x.size(dim) == tag.cut.size()) return own_places(enter(x, tag.group, sum), dim, tag);
  if (x.size(dim) == 1 || x.strides()[dim] == 0) return enter(x, tag.group, sum);
  // `x` is taken to be this rank's part already, which the program has cut itself.
  return x;
}

Tensor hand_over(const Tensor& x, const std::vector<int>& members) {
  if (positions_of(x) != nullptr) refuse("collective", x, "take a tensor with split positions");
  const Tag* tag = impl_of(x).tag.get();
  if (tag == nullptr || of(x) != nullptr || !includes(members, *tag->group)) return untagged(x);
  if (modes().op != nullptr) modes().op->combines_by_hand = true;
  return tag->term.defined() ? tag->term : untagged(x) / tag->group->size();
}

void hand_over_in_place(const Tensor& x, const std::vector<int>& members) {
  if (!tagged(x) || stays_split(x, members)) return;
  const NoGrad no_grad;
  const Array own = held_array(hand_over(x, members));
  if (!own.same_view(held_array(x))) kernels::copy(own, held_array(x));
  if (!impl_of(x).placement) impl_of(x).tag = nullptr;  // a parameter stays split
}

bool stays_split(const Tensor& x, const std::vector<int>& members) {
  return is_split(x) && !of(x)->of_positions() && !includes(members, *of(x)->group);
}

void note_collective(const Tensor& x, const std::vector<int>& members) {
  if (x.requires_grad() && !x.is_leaf())
    impl_of(x).origin.node->backward_sums_over = std::make_unique<std::vector<int>>(members);
}

Tensor fit_gradient(const Tensor& grad, const Port& port) {
  // A gradient with too few dimensions cannot be fitted. The caller reports the wrong shape.
  if (grad.dim() < port.shape.size()) return wrap(held_array(grad));
  const Tag* to = port.split.get();
  return fit_positions(grad, to != nullptr && to->of_positions() ? to->shown : port.shape, to);
}

}  // namespace detail::split

using namespace detail;

void detail::check_readable(const Tensor& x, bool by_program) {
  if (!is_split(x)) return;
  if (modes().op != nullptr) split::refuse(modes().op->name, x, "read a split tensor's memory");
  // Parameters have the shape of a rank's part, and programs inspect and save them as such.
  if (split::positions_of(x) != nullptr ||
      (by_program && source_of(impl_of(x)) != Source::parameters))
    split::refuse("item, to_vector or data_ptr", x, "read a split tensor's memory");
}

bool ops::is_split(const Tensor& x) { return split::of(x) != nullptr; }

Tensor ops::make_whole(const Tensor& x) {
  Tensor rest = split::whole_positions(x);
  return is_split(rest) ? split::gathered(split::untagged(rest), *split::of(rest)) : rest;
}

Tensor ops::own_part(const Tensor& x) {
  Tensor rest = split::whole_positions(x);
  return is_split(rest) ? split::untagged(rest) : rest;
}

Tensor ops::split_like(const Tensor& x, const Tensor& other) {
  const Tag* tag = split::of(other);
  if (tag == nullptr) return x;
  if (tag->of_positions()) {
    check(x.dim() == other.dim(), "split_like: expected the shape {}, got {}", other.shape(),
          x.shape());
    const Tensor part = split::positions_part("split_like", x, tag->dim, *tag);
    return split::with_positions(split_like(part, split::untagged(other)), *tag);
  }
  if (const Tag* own = split::of(x);
      own != nullptr && own->splits_like(*tag) && x.shape() == other.shape())
    return x;
  Tensor part = split::untagged(make_whole(x));
  if (part.shape() == split::whole_shape(other))
    part = split::own_places(split::enter(part, tag->group), tag->dim, *tag);
  check(part.shape() == other.shape(),
        "split_like: expected the shape of the whole, {}, or of this rank's part, {}; got {}",
        split::whole_shape(other), other.shape(), x.shape());
  return split::with_split(part.clone(), tag->group, tag->dim, tag->cut);
}

}  // namespace shardgrad
