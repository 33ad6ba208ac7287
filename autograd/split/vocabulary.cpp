#include "shardgrad/autograd/ops/creation.h"
#include "shardgrad/autograd/ops/elementwise.h"
#include "shardgrad/autograd/ops/indexing.h"
#include "shardgrad/autograd/ops/reductions.h"
#include "shardgrad/autograd/ops/support.h"
#include "shardgrad/autograd/split/rules.h"

namespace shardgrad::detail::split {
namespace {

/// This rank's part of `x`. An empty one gets a slice of zeros, so that place 0 can be looked up.
Tensor never_empty(const Tensor& x) {
  Tensor part = untagged(x);
  const std::int64_t dim = of(x)->dim;
  if (part.size(dim) > 0) return part;
  Shape filler = part.shape();
  filler[dim] = 1;
  return cat({part, zeros(filler, {.dtype = x.dtype(), .device = x.device()})}, dim);
}

/// The places of ids in this rank's part, or 0, and whether they are there.
std::pair<Tensor, Tensor> locate(const char* op, const Tensor& ids, const Tag& tag) {
  // An id that no rank has must not pass for zeros, so look all up in a table of the whole size.
  const Array wide = kernels::contiguous(index_array(op, ids));
  const Shape list{1, wide.numel(), 1};
  kernels::launch(ids.device(),
                  kernels::Gather{op, kernels::zeros({1, tag.cut.size(), 1}, uint8, ids.device()),
                                  wide.view(list), Array(list, uint8, ids.device())});
  const Tensor places = ids.to(int64) - tag.cut.first_of(tag.group->rank());
  const Tensor here = (places >= 0) & (places < tag.cut.size_on(tag.group->rank()));
  return {where(here, places, 0), here};
}

}  // namespace

Tensor look_up(const Tensor& indices, const Tensor& table) {
  const auto [places, here] = locate("embedding", untagged(make_whole(indices)), *of(table));
  const Tensor rows = masked_fill(embedding(places, never_empty(table)), ~here.unsqueeze(-1), 0);
  return add_terms(rows, of(table)->group, Sum::final);
}

Tensor class_losses(const char* op, const Tensor& logits, const Tensor& targets, double smoothing) {
  const Tag& tag = *of(logits);
  const auto [places, here] = locate(op, targets, tag);
  const Tensor wide = logits.to(compute_type(logits.dtype()));
  const Tensor own = untagged(wide);
  const Tensor of_target =
      where(here, gather(never_empty(wide), -1, places.unsqueeze(-1)).squeeze(-1), 0);

  // Three numbers for each target travel, whatever the number of classes.
  const int ranks = tag.group->size();
  const Tensor all =
      make_whole(with_split(stack({logsumexp(own, -1), of_target, sum(own, -1)}).unsqueeze(0),
                            tag.group, 0, Cut::evenly(ranks, ranks)));
  Tensor expected = (1 - smoothing) * sum(all.select(1, 1), 0);
  if (smoothing > 0)
    expected =
        expected + smoothing / static_cast<double>(tag.cut.size()) * sum(all.select(1, 2), 0);
  return logsumexp(all.select(1, 0), 0) - expected;
}

}  // namespace shardgrad::detail::split
