#pragma once

#include "shardgrad/autograd/tensor.h"

/// Functions that overwrite a parameter with its starting values. They record no history, and give
/// the same values however the tensor is sharded. On a parameter that has no memory yet, all but
/// `copy_` are deferred until its first use.
namespace shardgrad::nn::init {

/// Sets every element to `value`.
void constant_(const Tensor& tensor, double value);
/// Sets every element to 0.
void zeros_(const Tensor& tensor);
/// Sets every element to 1.
void ones_(const Tensor& tensor);
/// Draws every element uniformly from [low, high).
void uniform_(const Tensor& tensor, double low = 0, double high = 1);
/// Draws every element from a normal distribution with the standard deviation `std`.
void normal_(const Tensor& tensor, double mean = 0, double std = 1);
///@{
/// Draws with mean 0 and standard deviation gain sqrt(2 / (fan_in + fan_out)). For a weight
/// [out, in, ...], fan_in is `in` and fan_out is `out`, each times the remaining sizes.
void xavier_uniform_(const Tensor& tensor, double gain = 1);
void xavier_normal_(const Tensor& tensor, double gain = 1);
///@}
///@{
/// Draws with mean 0 and standard deviation sqrt(2 / ((1 + negative_slope²) fan_in)), which keeps
/// the size of activations steady through layers with a (leaky) ReLU.
void kaiming_uniform_(const Tensor& tensor, double negative_slope = 0);
void kaiming_normal_(const Tensor& tensor, double negative_slope = 0);
///@}
/// Copies `whole`, which has the tensor's full shape. A sharded tensor takes this rank's part.
void copy_(const Tensor& tensor, const Tensor& whole);

}  // namespace shardgrad::nn::init
