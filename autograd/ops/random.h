#pragma once

#include <cstdint>

#include "shardgrad/autograd/ops/creation.h"

namespace shardgrad {

/// Restarts the calling rank's random numbers, those of later parameters included.
void manual_seed(std::uint64_t seed);

/// Random numbers that are uniform in [0, 1), float32 by default.
Tensor rand(const Shape& shape, TensorOptions options = {});
/// Normal random numbers with mean 0 and variance 1, float32 by default.
Tensor randn(const Shape& shape, TensorOptions options = {});
/// Uniform int64 in [low, high), which are at most 2^32 apart.
Tensor randint(std::int64_t low, std::int64_t high, const Shape& shape, TensorOptions options = {});
/// Indices drawn in proportion to each row of `weights`, which has one or two dimensions.
Tensor multinomial(const Tensor& weights, std::int64_t num_samples, bool replacement = false);
/// Zeroes each element with probability `p`, and divides the others by 1 - p. Returns `x` itself
/// unless `training`.
Tensor dropout(const Tensor& x, double p = 0.5, bool training = true);

namespace ops {

/// `rand` in the shape, dtype and device of `x`. If `x` is split, so is the result.
Tensor rand_like(const Tensor& x);
/// `randn` in the shape, dtype and device of `x`. If `x` is split, so is the result.
Tensor randn_like(const Tensor& x);

/// The numbers from 0 to n - 1 in a random order, as int64 by default.
Tensor randperm(std::int64_t n, TensorOptions options = {});

}  // namespace ops
using namespace ops;

}  // namespace shardgrad
