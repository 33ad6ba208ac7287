// Finds where a split dimension goes when a tensor changes its shape. That takes some guessing:
// `size()` gives the sizes of a rank's part, a model's constants give those of the whole, and
// programs build new shapes from both.

#include <algorithm>
#include <numeric>

#include "shardgrad/autograd/split/rules.h"

namespace shardgrad::detail::split {
namespace {

/// The product of the sizes from dimension `first` up to `end`.
std::int64_t span_of(const Shape& shape, std::int64_t first, std::int64_t end = Shape::max_dims) {
  return Shape(shape.begin() + first, shape.begin() + std::min(end, shape.size())).numel();
}

/// The cut of dimension `dim` of `shape`, if the pieces that `tag` cuts from a tensor of the shape
/// `source` can be pieces of that dimension.
std::optional<Cut> cut_in(const Shape& source, const Tag& tag, const Shape& shape,
                          std::int64_t dim) {
  const std::int64_t repeats = span_of(source, 0, tag.dim) * tag.cut.repeats();
  const std::int64_t outer = span_of(shape, 0, dim);
  if (outer == 0 || repeats % outer != 0) return std::nullopt;
  return tag.cut.repeated(repeats / outer)
      .scaled(span_of(source, tag.dim + 1), span_of(shape, dim + 1));
}

std::optional<Cut> cut_in(const Tensor& x, const Shape& shape, std::int64_t dim) {
  return cut_in(x.shape(), *of(x), shape, dim);
}

/// How many dimensions of size 1 come right before `dim`.
std::int64_t ones_before(const Shape& shape, std::int64_t dim) {
  std::int64_t count = 0;
  while (count < dim && shape[dim - count - 1] == 1) ++count;
  return count;
}

/// The dimension of `shape` that is split after the reshape: as a rule, the innermost one that can
/// hold the ranks' pieces. `open` is the place of the -1 in the shape that the program gave.
std::optional<std::int64_t> destination(const Tensor& x, const Shape& shape, std::int64_t open) {
  const std::int64_t from = of(x)->dim;
  if (const auto& before = of(x)->before_reshape;
      before && before->first == shape && cut_in(x, shape, before->second))
    return before->second;
  std::int64_t last = shape.size() - 1;
  while (last >= 0 && !cut_in(x, shape, last)) --last;
  if (last < 0) return std::nullopt;

  // With one head on each rank, sizes alone cannot tell the heads from their neighbours.
  const bool merges_heads_with_batch = x.dim() == 4 && from == 1 && x.size(1) == 1 &&
                                       shape == Shape{x.size(0), x.size(2), x.size(3)};
  if (merges_heads_with_batch) return 0;
  // A new dimension of size 1 is the heads, as in [batch, time, 1, head_size].
  if (ones_before(shape, last) <= ones_before(x.shape(), from) || !cut_in(x, shape, last - 1))
    return last;
  const std::int64_t inner = span_of(x.shape(), from + 1);
  const bool was_one_head = span_of(shape, last) == inner;
  const bool becomes_one_head = span_of(shape, last + 1) == inner && last != open;
  return was_one_head || becomes_one_head ? last - 1 : last;
}

/// How many dimensions next to the split dimension `dim` of `source` must be merged with it to
/// explain the sizes beside the -1 at `open`. The fewer, the likelier it is that the program took
/// its sizes from `source`. For a source [2, 3, 8] that is split along its last dimension, {-1, 8}
/// gives 0, {-1, 24} gives 1, and {-1, 5} nothing.
std::optional<std::int64_t> distance(const Shape& shape, std::int64_t open, const Shape& source,
                                     std::int64_t dim) {
  for (std::int64_t steps = 0; steps < source.size(); ++steps) {
    for (std::int64_t d = open + 1; steps <= dim && d < shape.size(); ++d) {
      if (span_of(shape, d) == span_of(source, dim - steps)) return steps;
    }
    for (std::int64_t d = 1; dim + steps < source.size() && d <= open; ++d) {
      if (span_of(shape, 0, d) == span_of(source, 0, dim + steps + 1)) return steps;
    }
  }
  return std::nullopt;
}

/// Whether the program gave `shape` in the sizes of the whole tensor, and not of this rank's part.
/// Throws if the sizes fit neither.
bool is_in_whole_sizes(const char* op, const Tensor& x, const Shape& shape, std::int64_t open) {
  if (open == shape.size()) return shape.numel() == whole_shape(x).numel();
  const std::int64_t others = -shape.numel();
  if (others <= 0) return false;
  // All ranks must reach the same answer, so a part's size is used only if all parts are equal.
  const bool even = of(x)->cut.is_even(of(x)->group->size());
  const std::int64_t count = even ? x.numel() : whole_shape(x).numel();
  // {batch, time, heads, -1} can match a part's sizes by chance. If `heads` is 1, it looks like a
  // new dimension of size 1. If `heads` equals a part's number of features, the -1 looks like one.
  const bool is_last = open == shape.size() - 1;
  const bool one_head = is_last && shape.size() == 4 && x.dim() == 3 && is_along(x, -1) &&
                        shape[2] == 1 && shape[1] == x.size(1);
  const bool by_chance = one_head || (is_last && count == others);
  if (!one_head && count % others == 0 &&
      destination(x, infer_size(op, shape, count), open) == open)
    return !even;
  const auto from_part =
      even && !by_chance ? distance(shape, open, x.shape(), of(x)->dim) : std::nullopt;
  const auto from_whole = distance(shape, open, whole_shape(x), of(x)->dim);
  if (!from_part && !from_whole) {
    refuse(op, x,
           count % others != 0 && !is_last
               ? fmt::format("give each rank whole heads of {} ({} ranks must divide the heads)",
                             shape, of(x)->group->size())
               : fmt::format("tell whether {} counts all heads or this rank's (give every size, or "
                             "-1 for the dimension that is split)",
                             shape));
  }
  return from_whole && from_whole <= from_part.value_or(*from_whole);
}

/// Applies `change` to a stand-in for `x` that has all positions but no memory, to learn the shape
/// and the tag of the result.
Tensor rehearsed(const Tensor& x, const Unary& change) {
  const Tensor stand_in = wrap(Array::released(x.shape(), x.dtype(), x.device(), {}));
  if (features_in(of(x)) != nullptr) with_tag(stand_in, of(x)->inner);
  const Scoped plain(modes(), Modes{});
  return change(stand_in);
}

}  // namespace

Tensor reshaped_positions(const Tensor& x, const Unary& change, const Reshape& reshape) {
  if (whole_shape(x).numel() == 0) return change(whole_positions(x));
  const Tensor target = rehearsed(x, change);
  for (std::int64_t dim = target.dim() - 1; dim >= 0; --dim) {
    const std::optional<Cut> cut = cut_in(whole_shape(x), *of(x), whole_shape(target), dim);
    if (!cut || is_along(target, dim)) continue;
    Shape shape = target.shape();
    shape[dim] = cut->size_on(of(x)->group->rank());
    const Tensor own = is_split(target)
                           ? with_tag(reshape(untagged(untagged(x)), shape), impl_of(target).tag)
                           : reshape(untagged(x), shape);
    return with_positions(own,
                          {.group = of(x)->group, .dim = dim, .cut = *cut, .kind = of(x)->kind});
  }
  return change(read_only_copy(x));
}

Tensor reshaped(const char* op, const Tensor& x, const Shape& shape, const Reshape& reshape) {
  if (positions_of(x) != nullptr)
    return reshaped_positions(
        x, [&](const Tensor& whole) { return reshape(whole, shape); }, reshape);
  if (!is_split(x) || whole_shape(x).numel() == 0)
    return reshaped_into(op, make_whole(x), shape, 0, reshape);
  const std::int64_t open = std::ranges::find(shape, -1) - shape.begin();
  const bool whole = is_in_whole_sizes(op, x, shape, open);
  Shape own = infer_size(op, shape, whole ? whole_shape(x).numel() : x.numel());
  const std::optional<std::int64_t> dim = destination(x, own, open);
  if (!dim) refuse(op, x, fmt::format("give each rank a whole slice of {}", own));
  own[*dim] = cut_in(x, own, *dim)->size_on(of(x)->group->rank());
  return reshaped_into(op, x, own, *dim, reshape);
}

Tensor reshaped_into(const char* op, const Tensor& x, const Shape& shape, std::int64_t dim,
                     const Reshape& reshape) {
  if (!is_split(x))
    return moved(op, x, kept(x), [&](const Tensor& own) { return reshape(own, shape); });
  const std::optional<Cut> cut = cut_in(x, shape, dim);
  if (!cut) refuse(op, x, "reshape an empty tensor");
  Tag tag{.group = of(x)->group,
          .dim = dim,
          .cut = *cut,
          .before_reshape = std::pair(x.shape(), of(x)->dim)};
  return with_tag(reshape(untagged(x), shape), std::make_shared<Tag>(std::move(tag)));
}

std::vector<Tensor> strips(const char* op, const Tensor& x,
                           const std::vector<std::int64_t>& sizes) {
  const Tag& tag = *of(x);
  const std::int64_t total = std::accumulate(sizes.begin(), sizes.end(), std::int64_t{0});
  const std::int64_t repeats = tag.cut.repeats();
  const bool adds_up = total > 0 && (total == tag.cut.size() || total == x.size(tag.dim));
  std::vector<Cut> cuts;
  std::vector<std::int64_t> own_sizes;
  for (const std::int64_t size : sizes) {
    if (!adds_up || size * repeats % total != 0)
      refuse(op, x, "cut across the ranks' parts (use a layer for each piece)");
    cuts.push_back(tag.cut.repeated(size * repeats / total));
    own_sizes.push_back(cuts.back().size_on(tag.group->rank()));
  }
  std::vector<Tensor> parts = untagged(x).split_with_sizes(own_sizes, tag.dim);
  for (std::size_t i = 0; i < parts.size(); ++i) with_split(parts[i], tag.group, tag.dim, cuts[i]);
  return parts;
}

}  // namespace shardgrad::detail::split
