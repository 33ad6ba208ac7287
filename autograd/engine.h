#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "shardgrad/autograd/tensor.h"

// The backward pass. It runs ops in exactly the reverse of the order in which they finished, on the
// calling thread. A leaf's hooks run as soon as the last op that uses the leaf has run. Only the
// ops of DataParallel's replicas run side by side, each replica's on its own thread.
namespace shardgrad::autograd {

/// Adds the gradients of `outputs` to the `grad()` of every leaf that they depend on.
/// `grad_outputs` has the gradient to start from for each output. It may be left out for an output
/// of one element, and is then 1.
void backward(const std::vector<Tensor>& outputs, const std::vector<Tensor>& grad_outputs = {},
              BackwardOptions options = {});

/// The options of `autograd::grad`.
struct GradOptions {
  /// The gradient to start from for each output. By default 1, for outputs of one element.
  std::vector<Tensor> grad_outputs;
  /// Keeps saved tensors, so that backward can run through the graph again.
  bool retain_graph = false;
  /// Second derivatives are not supported: asking for them throws.
  bool create_graph = false;
  /// Returns an undefined tensor for an input that the outputs do not depend on.
  bool allow_unused = false;
};

/// The gradients of `outputs` with respect to `inputs`. No leaf's `grad()` changes.
std::vector<Tensor> grad(const std::vector<Tensor>& outputs, const std::vector<Tensor>& inputs,
                         const GradOptions& options = {});

/// Runs `callback` when the current backward pass has finished. Call it from a hook or a backward
/// function. If the pass throws, the callback is destroyed without being run.
void on_backward_end(std::function<void()> callback);

}  // namespace shardgrad::autograd

namespace shardgrad::detail {

/// Whether the running pass was started from within another.
bool is_inner_backward();
/// Whether the running pass has yet to run an op that uses this leaf.
bool awaits_gradient(const Tensor& leaf);

}  // namespace shardgrad::detail
