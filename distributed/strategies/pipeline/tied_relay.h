#pragma once

#include <vector>

#include "shardgrad/autograd/engine.h"
#include "shardgrad/autograd/ops/creation.h"
#include "shardgrad/autograd/split/tag.h"
#include "shardgrad/autograd/tensor_impl.h"
#include "shardgrad/distributed/groups/differentiable.h"
#include "shardgrad/distributed/strategies/pipeline/pipeline.h"

namespace shardgrad::detail {

/// Keeps an exact run's order of adding for a weight that the embedding and the head share.
///
/// On one rank, backward writes the head's term of that weight's gradient, and then adds the
/// embedding's term to it. A pipeline must add in the same order. So for each microbatch, the last
/// stage's term travels back through the stages, and the first stage's backward starts from it.
class TiedRelay {
 public:
  /// It lasts for one step. Without `tied` weights it does nothing.
  TiedRelay(const std::vector<Tensor>& tied, const dist::Stage& stage, dist::ProcessGroup group,
            Device device)
      : stage_(stage), group_(std::move(group)), device_(device) {
    std::ranges::copy_if(tied, std::back_inserter(tied_), &Tensor::requires_grad);
    terms_.resize(tied_.size());
    for (std::size_t i = 0; i < tied_.size() && (stage.first || stage.last); ++i) {
      // The last stage's hook copies its term. The first stage needs a hook too: with one, backward
      // collects the gradient in a tensor of its own and not in FSDP's buffer, which has no memory
      // yet when that stage's backward starts.
      hooks_.push_back(tied_[i].register_hook([this, i](const Tensor& grad) {
        if (stage_.last) terms_[i] = split::untagged(grad).clone();
        return Tensor();
      }));
      // This hook goes before the user's, so that the term is sent unchanged. The user's hooks then
      // take effect only once, on the first stage's sum.
      impl_of(tied_[i]).origin.node->outputs[0].hooks.move_last_to_front();
    }
  }
  TiedRelay(const TiedRelay&) = delete;
  TiedRelay& operator=(const TiedRelay&) = delete;
  ~TiedRelay() {
    for (const HookHandle& hook : hooks_) hook.remove();
  }

  /// Makes backward send the terms to the stage before, just ahead of the gradient of `input`.
  void send_with_gradient_of(const Tensor& input) {
    if (tied_.empty() || stage_.first || !input.requires_grad()) return;
    input.register_hook([this](const Tensor& /*grad*/) {
      send_terms();
      return Tensor();
    });
  }

  /// Runs one microbatch's backward, after receiving the terms from the next stage.
  void backward(std::vector<Tensor> roots) {
    std::vector<Tensor> grads(roots.size());
    for (std::size_t i = 0; i < tied_.size() && !stage_.last; ++i) {
      terms_[i] = dist::recv(group_.rank() + 1, group_, device_);
      if (!stage_.first) continue;
      roots.push_back(tied_[i]);
      grads.push_back(std::exchange(terms_[i], {}));
    }
    has_sent_ = stage_.first;
    autograd::backward(roots, grads);
    if (!has_sent_) send_terms();  // the input needed no gradient
  }

 private:
  void send_terms() {
    for (std::size_t i = 0; i < tied_.size(); ++i) {
      Tensor term = std::exchange(terms_[i], {});
      if (!term.defined())
        term = zeros(tied_[i].shape(), {.dtype = tied_[i].dtype(), .device = device_});
      dist::send(term, group_.rank() - 1, group_);
    }
    has_sent_ = true;
  }

  dist::Stage stage_;
  dist::ProcessGroup group_;
  Device device_;
  std::vector<Tensor> tied_;
  std::vector<Tensor> terms_;
  std::vector<HookHandle> hooks_;
  bool has_sent_ = false;
};

}  // namespace shardgrad::detail
