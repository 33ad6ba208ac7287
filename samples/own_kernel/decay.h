#pragma once

#include <shardgrad/shardgrad.h>

/// Along the last dimension, y[t] = x[t] + rate * y[t - 1]. Each step needs the one before it, so a
/// version made of the library's ops would need a loop of ops over t.
shardgrad::Tensor decayed_sum(const shardgrad::Tensor& x, double rate);
