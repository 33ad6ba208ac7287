#pragma once

#include "grading/lesson.h"

// Every rank of `world` has the same model and samples of its own, and all ranks call these
// functions together. Parameters are float32 leaves, and every backward reaches all of them.
//
// The two `average_` functions are called once, before training, and only attach hooks. From then
// on, whenever a backward returns, each parameter's `grad()` is its mean over the ranks. Between
// two backward passes the caller may clear the gradients, or leave them to be added to. The
// arguments live as long as the hooks run, so a hook may refer to them.

/// Each gradient is averaged by an all-reduce of its own, which starts when backward has made it.
void average_each(const Tensors& parameters, const ProcessGroup& world);

/// Groups the parameters into buckets, taking them from the last to the first, and keeping that
/// order within a bucket too. A bucket takes the next parameter if it then has at most `capacity`
/// bytes. A parameter that is larger than `capacity` has a bucket to itself. No bucket is empty.
std::vector<Tensors> plan_buckets(const Tensors& parameters, std::int64_t capacity);

/// The gradients of `bucket` are averaged by one all-reduce. It starts when backward has made the
/// last of them, whichever that is, and is waited for only at the end of backward. A model may have
/// several buckets, with one call of this function for each.
void average_together(const Tensors& bucket, const ProcessGroup& world);

/// `losses` has one dimension, with the loss of each of this rank's samples. Ranks may have
/// different numbers of samples, and some may have none. Returns a scalar to call backward on: the
/// mean of the ranks' results is the mean loss of all samples, and so is the mean of their
/// gradients. Backward must reach `losses` on every rank, also where they are empty.
Tensor loss_of_share(const Tensor& losses, const ProcessGroup& world);
