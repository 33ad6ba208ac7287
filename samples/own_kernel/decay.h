#pragma once

#include <shardgrad/shardgrad.h>

/// Along the last dimension, y[t] = x[t] + rate y[t - 1]. Each step needs the one before it, so
/// written with ops this would take one op for each step.
shardgrad::Tensor decayed_sum(const shardgrad::Tensor& x, double rate);
