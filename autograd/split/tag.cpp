#include "shardgrad/autograd/split/tag.h"

#include <algorithm>

#include "shardgrad/autograd/ops/creation.h"
#include "shardgrad/autograd/ops/elementwise.h"
#include "shardgrad/autograd/ops/indexing.h"
#include "shardgrad/autograd/ops/support.h"

namespace shardgrad {
namespace detail::split {
namespace {

Tensor summed_over(const Group& group, const Tensor& term) {
  Tensor sum = term.clone();
  group->sum_over_ranks(array_of(sum));
  return sum;
}

bool includes(const std::vector<int>& members, const ShardGroup& group) {
  return std::ranges::all_of(group.members(),
                             [&](int rank) { return std::ranges::count(members, rank) > 0; });
}

/// Whether every path from `x` back to a leaf passes a sum over `group` that the program wrote.
bool is_summed_by_hand(const Tensor& x, const ShardGroup& group) {
  std::vector<const Node*> nodes{impl_of(x).origin.node.get()};
  for (std::size_t i = 0; i < nodes.size(); ++i) {
    const Node& node = *nodes[i];
    if (node.backward_sums_over && *node.backward_sums_over == group.members()) continue;
    if (node.backward_sums_over || node.leaf || node.outputs[0].split) return false;
    for (const Edge& input : node.inputs) {
      if (input.node && std::ranges::count(nodes, input.node.get()) == 0)
        nodes.push_back(input.node.get());
    }
  }
  return true;
}

/// The ranks' parts, joined in the order of the whole.
Tensor gather_parts(const Tensor& part, const Tag& tag) {
  const int ranks = tag.group->size();
  Shape padded = part.shape();  // a gather needs equal sizes
  for (int rank = 0; rank < ranks; ++rank)
    padded[tag.dim] = std::max(padded[tag.dim], tag.cut.size_on(rank));
  padded.insert(0, ranks);
  const Array all(padded, part.dtype(), part.device());
  const auto place_of = [&](int rank) {
    return all.select(0, rank).narrow(tag.dim, 0, tag.cut.size_on(rank));
  };
  kernels::copy(array_of(part), place_of(tag.group->rank()));
  tag.group->gather_from_ranks(all, all.select(0, tag.group->rank()));

  std::vector<Tensor> parts;
  parts.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) parts.push_back(wrap(place_of(rank)));
  Tensor joined = cat(parts, tag.dim);
  if (tag.cut.in_rank_order()) return joined;
  std::vector<std::int64_t> sources(tag.cut.size());
  std::int64_t next = 0;
  for (int rank = 0; rank < ranks; ++rank) {
    for (const std::int64_t place : tag.cut.places_of(rank)) sources[place] = next++;
  }
  return index_select(joined, tag.dim, from_data(sources).to(part.device()));
}

}  // namespace

const Tag* of(const Tensor& x) {
  const Tag* tag = x.defined() ? impl_of(x).tag.get() : nullptr;
  return tag != nullptr && tag->dim >= 0 ? tag : nullptr;
}

bool is_along(const Tensor& x, std::int64_t dim) {
  return of(x) != nullptr && of(x)->dim == (dim < 0 ? dim + x.dim() : dim);
}

Shape whole_shape(const Tensor& x) {
  Shape shape = x.shape();
  if (const Tag* tag = of(x)) shape[tag->dim] = tag->cut.size();
  return shape;
}

void refuse(std::string_view op, const Tensor& x, std::string_view what) {
  fail(
      "{}: cannot {}: dimension {} of {} is split over {} ranks; pass make_whole(x) for all of it, "
      "or own_part(x) for this rank's part",
      op, what, of(x)->dim, whole_shape(x), of(x)->group->size());
}

Tensor with_tag(Tensor x, std::shared_ptr<const Tag> tag) {
  TensorImpl& impl = impl_of(x);
  impl.tag = std::move(tag);
  if (impl.origin.node && of(x) != nullptr)
    impl.origin.node->outputs[impl.origin.output].split = impl.tag;
  return x;
}

Tensor with_split(Tensor x, const Group& group, std::int64_t dim, const Cut& cut) {
  return with_tag(std::move(x), std::make_shared<Tag>(Tag{group, dim, cut}));
}

Tensor with_term(const Tensor& x, const Group& group, Tensor term) {
  return with_tag(x, std::make_shared<Tag>(Tag{.group = group, .term = std::move(term)}));
}

void share_split(const Tensor& view, TensorImpl& base) {
  const Tag* tag = of(view);
  for (std::int64_t dim = base.array.dim() - 1; tag != nullptr && !base.tag && dim >= 0; --dim) {
    if (base.array.size(dim) == view.size(tag->dim) &&
        base.array.stride(dim) == view.strides()[tag->dim])
      base.tag = std::make_shared<Tag>(Tag{tag->group, dim, tag->cut});
  }
}

Tensor untagged(const Tensor& x) {
  if (!tagged(x)) return x;
  const TensorImpl& source = impl_of(x);
  with_tag(x, source.tag);  // `requires_grad_` may have made the port since
  Tensor alias = wrap(held_array(x));
  TensorImpl& impl = impl_of(alias);
  impl.origin = source.origin;
  impl.requires_grad = source.requires_grad;
  impl.base = source.base ? source.base : Access::pointer(x);
  impl.rewrites = source.rewrites;
  impl.source = source_of(source);
  return alias;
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
  PureOp op("sum_parallel", {term});
  Tensor total = op.finish(summed_over(group, term),
                           [](autograd::Backward& back) { back.add_grad(0, back.grad()); });
  note_collective(total);
  return sum == Sum::final ? total : with_term(total, group, term);
}

Tensor own_places(const Tensor& whole, std::int64_t dim, const Tag& tag) {
  const int rank = tag.group->rank();
  if (!tag.cut.in_rank_order())
    return index_select(whole, dim, from_data(tag.cut.places_of(rank)).to(whole.device()));
  return whole.slice(dim, tag.cut.first_of(rank), tag.cut.first_of(rank + 1));
}

Tensor part_beside(const Tensor& x, std::int64_t dim, const Tag& tag, Sum sum) {
  if (x.size(dim) == tag.cut.size()) return own_places(enter(x, tag.group, sum), dim, tag);
  if (x.size(dim) == 1 || x.strides()[dim] == 0) return enter(x, tag.group, sum);
  return x;  // what has the size of a part is taken for one, which the program has cut itself
}

Tensor hand_over(const Tensor& x, const std::vector<int>& members) {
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
  return is_split(x) && !includes(members, *of(x)->group);
}

void note_collective(const Tensor& x, const std::vector<int>& members) {
  if (x.requires_grad() && !x.is_leaf())
    impl_of(x).origin.node->backward_sums_over = std::make_unique<std::vector<int>>(members);
}

Tensor fit_gradient(const Tensor& grad, const Port& port) {
  const Tag* from = of(grad);
  const Tag* to = port.split.get();
  const std::int64_t extra_dims = grad.dim() - port.shape.size();
  if (extra_dims < 0) return untagged(grad);  // which the caller refuses
  if (from != nullptr && to == nullptr) {
    const std::int64_t size = from->dim < extra_dims ? 1 : port.shape[from->dim - extra_dims];
    if (size == from->cut.size()) return make_whole(grad);
    // Every rank's part adds to an input that was broadcast along the split dimension.
    return size == 1 ? grad.sum(from->dim, true) : untagged(grad);
  }
  if (to == nullptr) return grad;
  const std::int64_t dim = to->dim + extra_dims;
  if (from != nullptr && from->dim == dim && from->group == to->group && from->cut == to->cut)
    return untagged(grad);
  const Tensor whole = untagged(make_whole(grad));
  return whole.size(dim) == to->cut.size() ? own_places(whole, dim, *to) : whole;
}

}  // namespace detail::split

using namespace detail;

void detail::check_readable(const Tensor& x, bool by_program) {
  if (!is_split(x)) return;
  if (modes().op != nullptr) split::refuse(modes().op->name, x, "read a split tensor's memory");
  // Parameters have the shape of a rank's part, and programs inspect and save them as such.
  if (by_program && source_of(impl_of(x)) != Source::parameters)
    split::refuse("item, to_vector or data_ptr", x, "read a split tensor's memory");
}

bool ops::is_split(const Tensor& x) { return split::of(x) != nullptr; }

Tensor ops::make_whole(const Tensor& x) {
  if (!is_split(x)) return x;
  const Tensor part = split::untagged(x);
  PureOp op("make_whole", {part});
  const Tag& tag = *split::of(x);
  return op.finish(split::gather_parts(part, tag), [tag](autograd::Backward& back) {
    back.add_grad(0, split::own_places(back.grad(), tag.dim, tag));
  });
}

Tensor ops::own_part(const Tensor& x) { return is_split(x) ? split::untagged(x) : x; }

Tensor ops::split_like(const Tensor& x, const Tensor& other) {
  const Tag* tag = split::of(other);
  if (tag == nullptr) return x;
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
