#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "shardgrad/autograd/tensor.h"

namespace shardgrad::autograd {

/// Runs callbacks just before and just after the backward of a stretch of forward computation.
///
/// It puts a marker op into the graph at each end of the stretch. Backward runs ops in reverse
/// order, so the later marker runs before all ops of the stretch and the earlier one after them,
/// whichever parameters and inputs need gradients.
class BackwardBracket {
 public:
  /// Begins the stretch.
  BackwardBracket();

  /// Ends the stretch, and replaces `outputs` by the tensors that forward must go on with. Returns
  /// false, and does nothing, if none of them needs a gradient.
  ///
  /// `before` is told whether the pass adds gradients to leaves. `autograd::grad` does not: it
  /// passes false to `before`, and never calls `after`.
  bool close(std::vector<Tensor>& outputs, std::function<void(bool accumulates)> before,
             std::function<void()> after) const;

 private:
  std::shared_ptr<std::function<void()>> after_ = std::make_shared<std::function<void()>>();
  Tensor opening_;
};

}  // namespace shardgrad::autograd
