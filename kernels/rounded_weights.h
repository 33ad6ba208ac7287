#pragma once

#include "shardgrad/kernels/kernels.h"

// Under autocast every product needs its weight in 16 bits. That copy is kept with the weight's
// storage until the weight is written to. So further microbatches, generated tokens and frozen
// weights need no conversion, and Adam writes the next copy while it updates the weight.
namespace shardgrad::kernels {

/// Like `cast`, but for a whole weight it returns the kept copy. Nothing may write to the result.
Array rounded(const Array& array, DType dtype);

/// Takes the copy away from the weight, for an update that writes both. The result is undefined
/// unless the copy is up to date and no graph has saved it.
Array take_rounded(const Array& weight);
/// Says that `copy` has the present values of `weight`.
void keep_rounded(const Array& weight, const Array& copy);

}  // namespace shardgrad::kernels
