#pragma once

#include "shardgrad/autograd/split/tag.h"

// The two collectives between a whole array and the ranks' parts of it, for any cut.
namespace shardgrad::detail::split {

/// The ranks' parts, joined in the order of the whole.
Array gather_parts(const Array& part, const Tag& tag);
/// `own` gets this rank's part of the sum of every rank's `whole`.
void sum_parts(const Array& whole, const Tag& tag, const kernels::Sink& own);

}  // namespace shardgrad::detail::split
