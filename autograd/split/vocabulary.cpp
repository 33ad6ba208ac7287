#include <cmath>
#include <limits>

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

/// For each id, its index in this rank's part, or 0 if another rank has it; and whether it is here.
std::pair<Tensor, Tensor> locate(const char* op, const Tensor& ids, const Tag& tag) {
  // An id that is out of range would silently give zeros on every rank. Looking all ids up in a
  // dummy table of the whole size makes it throw.
  const Array wide = kernels::contiguous(index_array(op, ids));
  const Shape list{1, wide.numel(), 1};
  kernels::launch(ids.device(),
                  kernels::Gather{op, kernels::zeros({1, tag.cut.size(), 1}, uint8, ids.device()),
                                  wide.view(list), Array(list, uint8, ids.device())});
  const Tensor places = ids.to(int64) - tag.cut.first_of(tag.group->rank());
  const Tensor here = (places >= 0) & (places < tag.cut.size_on(tag.group->rank()));
  return {where(here, places, 0), here};
}

/// Each row's logsumexp. The cross-entropy kernel computes it without a copy of the rows.
Tensor log_sums_of(const Array& rows) {
  const std::int64_t count = rows.size(0);
  const DType wide = compute_type(rows.dtype());
  if (rows.size(1) == 0) return full({count}, -INFINITY, {.dtype = wide, .device = rows.device()});
  const Array stats({count, 2}, wide, rows.device());
  const Array any_class = kernels::zeros({count}, int64, rows.device());
  kernels::launch(rows.device(), kernels::CrossEntropy{{rows, any_class, stats, -1, 0},
                                                       Array({count}, wide, rows.device())});
  const Tensor peaks = wrap(stats.select(1, 0));
  return where(peaks == -INFINITY, peaks, peaks + wrap(stats.select(1, 1)));
}

}  // namespace

bool is_vocabulary(const Tensor& x, std::int64_t dim) {
  return is_along(x, dim) && !of(x)->of_positions() && of(x)->cut.in_rank_order();
}

Tensor look_up(const Tensor& indices, const Tensor& table) {
  const auto [places, here] = locate("embedding", untagged(make_whole(indices)), *of(table));
  const Tensor rows = masked_fill(embedding(places, never_empty(table)), ~here.unsqueeze(-1), 0);
  return add_terms(rows, of(table)->group, Sum::final);
}

Tensor class_losses(const char* op, const Tensor& logits, const Tensor& targets, double smoothing) {
  const Tag& tag = *of(logits);
  const auto [places, here] = locate(op, targets, tag);
  const Tensor own = untagged(logits);
  const DType wide = compute_type(own.dtype());
  const std::int64_t classes = tag.cut.size();
  PureOp recorded("cross_entropy", {own});
  const Array rows = as_rows(array_of(own));
  const Tensor of_target =
      where(here, gather(never_empty(logits), -1, places.unsqueeze(-1)).squeeze(-1).to(wide), 0);
  const Array sums = kernels::zeros({rows.size(0), 1}, wide, rows.device());
  if (smoothing > 0) kernels::sum_into(rows, {sums});

  // The ranks exchange three numbers for each target, whatever the number of classes: the logsumexp
  // of their logits, the target's logit, and the sum of their logits for label smoothing.
  const int ranks = tag.group->size();
  const Tensor numbers = stack({log_sums_of(rows), of_target.flatten(), wrap(sums.flat())});
  const Tensor all =
      make_whole(with_split(numbers.unsqueeze(0), tag.group, 0, Cut::evenly(ranks, ranks)));
  const Tensor log_sums = logsumexp(all.select(1, 0), 0);
  Tensor expected = (1 - smoothing) * sum(all.select(1, 1), 0);
  if (smoothing > 0)
    expected = expected + smoothing / static_cast<double>(classes) * sum(all.select(1, 2), 0);

  recorded.save({wrap(rows), targets.to(int64).flatten() - tag.cut.first_of(tag.group->rank()),
                 stack({log_sums, zeros_like(log_sums)}, 1)});
  const Tensor losses = log_sums - expected;
  return recorded.finish(
      wrap(array_of(losses).view(targets.shape())),
      [classes, smoothing, shape = own.shape()](autograd::Backward& back) {
        constexpr std::int64_t no_target = std::numeric_limits<std::int64_t>::min();
        const Array& saved = array_of(back.saved(0));
        const Array grad = reuse_or_allocate(saved);
        if (grad.numel() > 0) {
          kernels::launch(grad.device(), kernels::CrossEntropyBackward{
                                             {saved, array_of(back.saved(1)),
                                              array_of(back.saved(2)), no_target, smoothing},
                                             kernels::contiguous(array_of(back.grad())),
                                             grad,
                                             classes});
        }
        back.add_grad(0, wrap(grad.view(shape)));
      });
}

}  // namespace shardgrad::detail::split
