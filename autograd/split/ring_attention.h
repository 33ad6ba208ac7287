#pragma once

#include <functional>

#include "shardgrad/autograd/split/tag.h"

// Attention over positions that are split among ranks (Liu et al., "Ring Attention"). Each rank
// keeps its queries, while the keys and values go round from rank to rank. A rank attends to the
// keys that it holds while the next ones are on their way, and merges the results as an online
// softmax does.
namespace shardgrad::detail::split {

/// The ranks of the ring, and which positions of the queries and of the keys each of them owns.
struct Ring {
  Group group;
  Cut queries;
  Cut keys;
};

/// Whether cuDNN is to compute this block of the scores.
using ChooseCudnn = std::function<bool(const kernels::AttentionProblem&)>;

// These replace the launch of an attention kernel, and every rank of the ring must call them. The
// queries, keys, values and results hold only this rank's positions. The mask and the dropout's
// random numbers cover the whole sequence.

void attend_in_ring(const Ring& ring, const kernels::Attention& kernel, const ChooseCudnn& choose);
void attend_in_ring(const Ring& ring, const kernels::AttentionBackward& kernel,
                    const ChooseCudnn& choose);

}  // namespace shardgrad::detail::split
