#pragma once

#include <functional>

#include "shardgrad/autograd/split/tag.h"

// Attention over positions that are split among ranks (Liu et al., "Ring Attention"). Each rank
// keeps its queries, while the keys and values go round from rank to rank. A rank attends to those
// that it has while the next are on their way, and merges the results as a running softmax does.
namespace shardgrad::detail::split {

struct Ring {
  Group group;
  Cut queries;
  Cut keys;
};

/// Whether cuDNN is to compute this block of the scores.
using ChooseCudnn = std::function<bool(const kernels::AttentionProblem&)>;

// These stand in for the kernels. The arrays hold this rank's positions, while the mask and the
// dropout's numbers are those of all.

void attend_in_ring(const Ring& ring, const kernels::Attention& kernel, const ChooseCudnn& choose);
void attend_in_ring(const Ring& ring, const kernels::AttentionBackward& kernel,
                    const ChooseCudnn& choose);

}  // namespace shardgrad::detail::split
