#pragma once

#include <functional>

#include "shardgrad/autograd/split/tag.h"

// Splitting the positions of a sequence is one more tag, with two differences.
//
// The tensor shows its whole length in `shape()`. Programs build positions, masks and shapes from
// that length, and what they build is then cut to fit. Nothing has to be guessed from a size.
//
// Tags nest. Context parallelism has ranks of its own, so its tag lies around whatever tag the
// tensor-parallel ranks give to one rank's part. An op takes the outer tag off and calls itself.
// Sequence parallelism uses the tensor-parallel ranks, so it takes turns with split features.
namespace shardgrad::detail::split {

using Unary = std::function<Tensor(const Tensor&)>;

/// Puts a split of positions around this rank's part, which an op has just made.
Tensor with_positions(Tensor own, const Tag& tag);
/// A split of `length` positions over the ranks of `group`.
Tag positions_tag(Tag::Kind kind, const Group& group, std::int64_t dim, std::int64_t length);
/// Splits dimension `dim`, counted from the end, unless that is done or it is too short for all.
Tensor split_positions(const Tensor& x, Tag::Kind kind, const Group& group, std::int64_t dim);
/// Gathers the positions. Features stay split.
Tensor whole_positions(const Tensor& x);
/// The same in place of a view, which a write could not reach the original through.
Tensor read_only_copy(const Tensor& x);
/// What is within `tag` if `x` were split by it along `dim`.
Tensor positions_part(std::string_view op, const Tensor& x, std::int64_t dim, const Tag& tag);
/// `enter` for ranks that have different positions.
Tensor enter_positions(const Tensor& x, const Group& group);

/// Applies a linear `move` between context-parallel ranks to this rank's values of `x`, which keeps
/// what it knows about the tensor-parallel ranks.
Tensor beneath(const Tensor& x, const Unary& move);

/// The positions from `first` up to `end`. Each rank keeps those that it has, so nothing travels.
Tensor slice_positions(const Tensor& x, std::int64_t first, std::int64_t end);

}  // namespace shardgrad::detail::split
