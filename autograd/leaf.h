#pragma once

#include "shardgrad/autograd/hooks.h"
#include "shardgrad/kernels/kernels.h"

namespace shardgrad::detail {

struct Port;

/// Where the gradients of a tensor that no op made end up.
struct Leaf {
  Array grad;
  Array destination;
  HookList<void()> after_accumulation;

  /// Where a kernel writes, or adds, the next term of the gradient.
  kernels::Sink sink(const Port& port);
  void add(const Port& port, Array term);
};

}  // namespace shardgrad::detail
