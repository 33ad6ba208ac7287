#pragma once

#include <array>
#include <span>

#include "grading/lesson.h"

// Sums whose bits do not depend on the number of ranks. All values are finite. Every rank calls the
// functions that take `world` together.

/// What plain data parallelism makes of `terms` on that many ranks, computed here without any. Term
/// c belongs to rank c mod `ranks`. Each rank adds its terms to 0 in their order, and then the
/// ranks' sums are added to 0 in rank order. Every addition rounds to a float.
float sum_by_ranks(std::span<const float> terms, int ranks);

/// Computes the gradient of a microbatch: a contiguous float32 tensor of one dimension, which you
/// must not change.
using GradientOf = std::function<Tensor(int microbatch)>;

/// Returns on every rank ((0 + g0) + g1) + ..., the float32 sum of the gradients of `microbatches`
/// microbatches in their order. Each has `length` elements, and both numbers are at least 1.
/// Microbatch c belongs to rank c mod N: only that rank calls `gradient_of(c)`, and only once.
/// The network may move values but not add them, so this function uses no all-reduce.
Tensor ordered_sum(int microbatches, std::int64_t length, const GradientOf& gradient_of,
                   const ProcessGroup& world);

/// A sum of floats that has not been rounded. Bin e belongs to the floats whose exponent field is
/// e, and counts units of 2^(e - 150). The exception is bin 0, whose unit is that of bin 1.
using Bins = std::array<std::int64_t, 256>;

/// Adds `value` to its bin, as a whole number of that bin's units, which may be negative.
void add(Bins& bins, float value);

/// The sum of what the bins are worth, added as doubles in an order that is always the same.
double total(const Bins& bins);

/// Returns on every rank the `total` of one set of bins to which all ranks' `own` values have been
/// added. The ranks have different numbers of values, and some have none.
double sum_of_all(std::span<const float> own, const ProcessGroup& world);
