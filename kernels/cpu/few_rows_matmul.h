#pragma once

#include "shardgrad/kernels/kernels.h"

namespace shardgrad::kernels::cpu {

/// Whether `a` has so few rows that the time goes into reading `b`, as in generating a token, and
/// `b` is a transposed weight.
bool has_few_rows(const Array& a, const Array& b);

/// For such matrices. `out` and the optional `bias` may have any floating type.
void few_rows_matmul(const Array& a, const Array& b, const Sink& out, const Array& bias);

}  // namespace shardgrad::kernels::cpu
