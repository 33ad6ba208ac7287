#pragma once

#include "shardgrad/kernels/kernels.h"

namespace shardgrad::kernels::cpu {

/// One product of matrices that are not empty, each with a unit stride along rows or columns. All
/// arrays have the same compute type.
void blocked_matmul(const Array& a, const Array& b, const Sink& out, const Array& bias);

}  // namespace shardgrad::kernels::cpu
