#pragma once

#include "shardgrad/kernels/kernels.h"

// Under autocast every product needs its weight in 16 bits. That copy stays with the weight's
// storage until the version moves, so further microbatches, generated tokens and frozen weights
// convert nothing, and Adam writes the next copy in the pass that it makes anyway.
namespace shardgrad::kernels {

/// `cast`, which for a whole weight returns the kept copy. Nothing may write to the result.
Array rounded(const Array& array, DType dtype);

/// For an update that writes both: takes the copy away from the weight. It is undefined unless it
/// is up to date and no graph has saved it.
Array take_rounded(const Array& weight);
/// Says that `copy` has the present values of `weight`.
void keep_rounded(const Array& weight, const Array& copy);

}  // namespace shardgrad::kernels
