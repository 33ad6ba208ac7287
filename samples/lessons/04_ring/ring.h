#pragma once

#include "grading/lesson.h"

// All-reduce from send and receive. Every rank of `world` calls these functions together. `data` is
// a contiguous float32 tensor of one dimension, and has the same length on every rank.

/// Overwrites `data` with its sum over the ranks. Only rank 0 talks to the others.
void star_all_reduce(const Tensor& data, const ProcessGroup& world);

/// Cuts `data` into `count` consecutive views, whose lengths differ by at most 1. The longer ones
/// come first, and some are empty if `data` is short.
Tensors cut(const Tensor& data, int count);

/// Sends `outgoing` to the next rank of the ring, and overwrites `incoming` with what the rank
/// before sent. It returns when both are done. The ring has at least two ranks.
void pass_on(const Tensor& outgoing, const Tensor& incoming, const ProcessGroup& world);

/// Overwrites `data` with its sum over the ranks, by passing chunks of it round the ring. Rank r of
/// N sends only to the next rank, (r + 1) mod N.
void ring_all_reduce(const Tensor& data, const ProcessGroup& world);
