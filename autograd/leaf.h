#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "shardgrad/autograd/hooks.h"
#include "shardgrad/kernels/kernels.h"

namespace shardgrad::detail {

struct Port;
class Offload;
class ShardGroup;

/// Where the gradients of a tensor that no op made end up.
struct Leaf {
  Array grad;
  Array destination;
  HookList<void()> after_accumulation;
  /// Once a strategy has taken the gradient over, the user's hooks are here for it to run.
  std::optional<HookList<void()>> after_averaging;
  std::function<void()> before_write;
  /// The ranks over which DDP or FSDP averages the gradient.
  std::shared_ptr<ShardGroup> averaged_over;
  /// Set while an optimizer keeps copies of the value and the gradient on the host.
  std::weak_ptr<Offload> offload;

  /// Where a kernel writes, or adds, the next term of the gradient.
  kernels::Sink sink(const Port& port);
  void add(const Port& port, Array term);
};

// A gradient may lie in a buffer that the next step reuses, such as a bucket. It is then a window
// on that buffer, with a storage of its own, whose count of owners shows whether a user has kept
// it.

Array gradient_in(const Array& buffer);
/// Moves the gradient, for all who hold it, from its buffer to new memory.
void move_out_of_buffer(const Array& grad);
/// Makes `grad` undefined. Whoever else holds it keeps its values.
void drop_gradient(Array& grad);

}  // namespace shardgrad::detail
