#pragma once

#include "shardgrad/autograd/tensor.h"

// These record no history, and give the same values however the tensor is sharded. On a parameter
// that has not been used yet, all but `copy_` only note what to do later.
namespace shardgrad::nn::init {

void constant_(const Tensor& tensor, double value);
void zeros_(const Tensor& tensor);
void ones_(const Tensor& tensor);
void uniform_(const Tensor& tensor, double low = 0, double high = 1);
void normal_(const Tensor& tensor, double mean = 0, double std = 1);
void xavier_uniform_(const Tensor& tensor, double gain = 1);
void xavier_normal_(const Tensor& tensor, double gain = 1);
/// By fan-in, for a (leaky) ReLU.
void kaiming_uniform_(const Tensor& tensor, double negative_slope = 0);
void kaiming_normal_(const Tensor& tensor, double negative_slope = 0);
/// Takes this rank's part of `whole`.
void copy_(const Tensor& tensor, const Tensor& whole);

}  // namespace shardgrad::nn::init
