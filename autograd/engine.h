#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "shardgrad/autograd/tensor.h"

// Backward runs ops in exactly the reverse of the order in which they finished, on the calling
// thread. A leaf's hooks run as soon as the last op that uses it has. The ops of DataParallel's
// replicas run side by side, each replica's on its own thread.
namespace shardgrad::autograd {

/// Adds the gradients of `outputs` to every leaf's. A missing `grad_output` is 1, for one element.
void backward(const std::vector<Tensor>& outputs, const std::vector<Tensor>& grad_outputs = {},
              BackwardOptions options = {});

struct GradOptions {
  std::vector<Tensor> grad_outputs;
  bool retain_graph = false;
  /// Second derivatives are not supported: asking for them throws.
  bool create_graph = false;
  /// Returns an undefined tensor for an input that the outputs do not depend on.
  bool allow_unused = false;
};

/// The gradients of `outputs` with respect to `inputs`. No leaf's `grad()` changes.
std::vector<Tensor> grad(const std::vector<Tensor>& outputs, const std::vector<Tensor>& inputs,
                         const GradOptions& options = {});

/// From a hook or a backward function: runs `callback` when the current pass has finished.
/// If the pass throws, the callback is destroyed unrun.
void on_backward_end(std::function<void()> callback);

}  // namespace shardgrad::autograd

namespace shardgrad::detail {

/// Whether the running pass was started from within another.
bool is_inner_backward();
/// Whether the running pass has yet to run an op that uses this leaf.
bool awaits_gradient(const Tensor& leaf);

}  // namespace shardgrad::detail
