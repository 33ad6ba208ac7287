#pragma once

#include <cstdint>

#include "shardgrad/kernels/cpu/simd.h"

// A CPU with bfloat16 instructions multiplies two neighbouring steps of a product's depth at once.
// Such a pair fills the 32 bits of a float, and travels through packing and transposing as one.
namespace shardgrad::kernels::cpu {

bool has_bf16_instructions();

// Both functions below round floats to bfloat16, and need those instructions. They work on 16 pairs
// at a time, so a row must have a multiple of 16.

/// Pair i has elements 2i and 2i + 1.
void pair_neighbours(const float* from, std::int64_t pairs, void* to);
/// Row i of `to` pairs rows 2i and 2i + 1 of `from`. A last row without a partner gets zeros.
void pair_rows(const float* from, std::int64_t rows, std::int64_t columns, float* to);

}  // namespace shardgrad::kernels::cpu
