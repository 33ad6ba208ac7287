#include "shardgrad/autograd/split/positions.h"

#include "shardgrad/autograd/ops/support.h"
#include "shardgrad/autograd/split/parts.h"

namespace shardgrad::detail::split {
namespace {

/// A copy of this rank's positions of a tensor without a tag, so that the whole can be freed.
Tensor own_positions(const Tensor& whole, const Tag& tag) {
  PureOp op("split_positions", {whole});
  const Tensor own = own_places(whole, tag.dim, tag);
  return op.finish(wrap(array_of(tag.cut.in_rank_order() ? own.clone() : own)),
                   [tag](autograd::Backward& back) {
                     back.add_grad(0, wrap(gather_parts(array_of(back.grad()), tag)));
                   });
}

}  // namespace

Tensor with_positions(Tensor own, const Tag& tag) {
  Tag outer{.group = tag.group,
            .dim = tag.dim,
            .cut = tag.cut,
            .kind = tag.kind,
            .shown = own.shape(),
            .inner = impl_of(own).tag};
  outer.shown[tag.dim] = tag.cut.size();
  return with_tag(std::move(own), std::make_shared<Tag>(std::move(outer)));
}

Tag positions_tag(Tag::Kind kind, const Group& group, std::int64_t dim, std::int64_t length) {
  // Only context parallelism needs the balanced cut. Under sequence parallelism, attention gets all
  // positions on every rank.
  return {.group = group,
          .dim = dim,
          .cut = kind == Tag::Kind::context ? Cut::balanced(length, group->size())
                                            : Cut::evenly(length, group->size()),
          .kind = kind};
}

Tensor split_positions(const Tensor& x, Tag::Kind kind, const Group& group, std::int64_t dim) {
  const bool is_inner = kind == Tag::Kind::sequence;
  if (in_context(x))
    return is_inner ? with_positions(split_positions(untagged(x), kind, group, dim), *of(x)) : x;
  if (group->size() == 1 || x.dim() < -dim || x.size(dim) < group->size()) return x;
  if (is_inner ? is_split(x) : positions_of(x) == nullptr && is_along(x, dim)) return x;
  const Tag tag = positions_tag(kind, group, x.dim() + dim, x.size(dim));
  return with_positions(positions_part("split_positions", x, tag.dim, tag), tag);
}

Tensor whole_positions(const Tensor& x) {
  const Tag* tag = positions_of(x);
  if (tag == nullptr) return x;
  return beneath(untagged(x), [&](const Tensor& own) { return gathered(own, *tag); });
}

Tensor read_only_copy(const Tensor& x) {
  Tensor whole = whole_positions(x);
  const Array& part = held_array(x);
  impl_of(whole).stands_for_view =
      std::make_shared<TensorImpl::Viewed>(TensorImpl::Viewed{part, part.storage().version()});
  return whole;
}

Tensor positions_part(std::string_view op, const Tensor& x, std::int64_t dim, const Tag& tag) {
  if (is_along(x, dim) && of(x)->cuts_like(tag)) return untagged(x);
  const Tensor whole = tag.kind == Tag::Kind::context ? whole_along(whole_positions(x), dim)
                                                      : untagged(make_whole(x));
  check(whole.size(dim) == tag.cut.size(),
        "{}: shapes differ: dimension {} of {} meets one of size {}", op, dim, x.shape(),
        tag.cut.size());
  return beneath(whole,
                 [&](const Tensor& all) { return own_positions(all, {tag.group, dim, tag.cut}); });
}

Tensor enter_positions(const Tensor& x, const Group& group) {
  if (!x.requires_grad() || !is_grad_enabled() || !x.is_leaf()) return enter(x, group, Sum::final);
  // The gradient must be summed over the group's N ranks. If DDP or FSDP is about to average it
  // over ranks that include those, each rank multiplies its term by N instead: the average then
  // gives the sum, and nothing needs to be sent here.
  const Group& averaging = leaf_of("enter_parallel", x).averaged_over;
  const int times = averaging && includes(averaging->members(), *group) ? group->size() : 1;
  PureOp op("enter_parallel", {x});
  Tensor entered = op.finish(x, [group, times](autograd::Backward& back) {
    const Array& term = array_of(back.grad());
    const Array grad = reuse_or_allocate(term);
    kernels::map(kernels::functor::Mul{}, {term, Scalar(times)}, grad);
    if (times == 1) group->sum_over_ranks(grad);
    back.add_grad(0, wrap(grad));
  });
  // FSDP gathers weights in 16 bits, and still takes their gradients in 32.
  impl_of(entered).origin.node->outputs[0].dtype = compute_type(x.dtype());
  return entered;
}

Tensor beneath(const Tensor& x, const Unary& move) {
  // A sequence-parallel split is gathered first. Context-parallel ranks may hold different numbers
  // of positions, and their inner cuts would then not match.
  if (positions_of(x) != nullptr) return move(whole_positions(x));
  Tensor result = move(untagged(x));
  const std::shared_ptr<const Tag>& tag = impl_of(x).tag;
  if (tag && tag->term.defined()) return with_term(result, tag->group, move(tag->term));
  return with_tag(std::move(result), tag);
}

Tensor slice_positions(const Tensor& x, std::int64_t first, std::int64_t end) {
  Tag tag = *of(x);
  const int rank = tag.group->rank();
  const std::int64_t own_first = tag.cut.sliced(0, first).size_on(rank);
  tag.cut = tag.cut.sliced(first, end);
  return with_positions(untagged(x).slice(tag.dim, own_first, own_first + tag.cut.size_on(rank)),
                        tag);
}

}  // namespace shardgrad::detail::split
