#pragma once

#include "shardgrad/kernels/kernels.h"

namespace shardgrad::kernels::cpu {

/// Whether oneDNN has fast kernels for this type on this CPU. Below AVX-512, version 2 has none for
/// small shapes and none for bfloat16.
bool onednn_multiplies(DType dtype);

/// One product of matrices that are not empty, each with a unit stride along rows or columns.
/// The output is float32 or of their type, and the optional bias float32.
void onednn_matmul(const Array& a, const Array& b, const Sink& out, const Array& bias);

}  // namespace shardgrad::kernels::cpu
