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

/// The gradient of a leaf, which is a tensor that no op made, and the hooks that wait for it.
struct Leaf {
  Array grad;
  Array destination;  // the buffer from `set_grad_destination`, if any
  HookList<void()> after_accumulation;
  /// After `take_over_gradient`, the user's hooks wait here until the strategy runs them.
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

// A gradient may lie in a buffer that the next step reuses, such as a DDP bucket. The gradient then
// gets a `Storage` of its own over the buffer's memory. The number of owners of that storage shows
// whether a user still holds the gradient, which must then be copied out before the reuse.

Array gradient_in(const Array& buffer);
/// Moves the gradient, for all who hold it, from its buffer to new memory.
void move_out_of_buffer(const Array& grad);
/// Makes `grad` undefined. Anyone else who holds the gradient still sees its values.
void drop_gradient(Array& grad);

}  // namespace shardgrad::detail
