#pragma once

#include <functional>

#include "shardgrad/autograd/split/tag.h"

// Sequence and context parallelism split the positions of a sequence. Their tags work like those of
// split features, with two differences.
//
// First, `shape()` shows the whole length of the sequence, and not this rank's. Programs build
// positions, masks and shapes from that length, and ops cut what they build to this rank's
// positions. So no op has to guess whether a size is that of a part or of the whole.
//
// Second, tags nest. Context parallelism has a group of its own, so its tag is the outer one, and
// `Tag::inner` says how the tensor-parallel ranks divide this rank's positions. An op takes the
// outer tag off and calls itself. Sequence parallelism uses the tensor-parallel group, so that
// group splits a tensor by positions or by features, never both.
namespace shardgrad::detail::split {

using Unary = std::function<Tensor(const Tensor&)>;

/// Marks `own`, which an op has just made, as this rank's positions under `tag`. Any tag that `own`
/// already has becomes the inner one.
Tensor with_positions(Tensor own, const Tag& tag);
/// A split of `length` positions over the ranks of `group`.
Tag positions_tag(Tag::Kind kind, const Group& group, std::int64_t dim, std::int64_t length);
/// Splits dimension `dim`, counted from the end. Returns `x` itself if it is already split, or has
/// fewer positions than there are ranks.
Tensor split_positions(const Tensor& x, Tag::Kind kind, const Group& group, std::int64_t dim);
/// Gathers the positions. Features stay split.
Tensor whole_positions(const Tensor& x);
/// `whole_positions` for an op that would return a view on one rank. A write to the copy could not
/// reach `x`, so it throws (see `TensorImpl::stands_for_view`).
Tensor read_only_copy(const Tensor& x);
/// The positions of `x` along `dim` that `tag` gives this rank, without that tag. `x` is gathered
/// first if it is split in another way.
Tensor positions_part(std::string_view op, const Tensor& x, std::int64_t dim, const Tag& tag);
/// `enter` for a whole tensor, such as a weight, that each rank uses with its own positions.
Tensor enter_positions(const Tensor& x, const Group& group);

/// Applies `move`, a linear exchange between context-parallel ranks such as a gather or a sum, to
/// this rank's values of `x`. The result keeps the tensor-parallel tag of `x`, and a term in that
/// tag is moved too.
Tensor beneath(const Tensor& x, const Unary& move);

/// The positions from `first` up to `end`. Each rank keeps those that it has, so nothing travels.
Tensor slice_positions(const Tensor& x, std::int64_t first, std::int64_t end);

}  // namespace shardgrad::detail::split
