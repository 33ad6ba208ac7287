#include "shardgrad/autograd/bracket.h"

#include <algorithm>

#include "shardgrad/autograd/ops/creation.h"
#include "shardgrad/autograd/ops/support.h"

namespace shardgrad::autograd {

BackwardBracket::BackwardBracket() {
  const Tensor anchor = empty({0}, {.requires_grad = true});
  Op op("after_backward", {anchor});
  opening_ = op.finish(anchor, [after = after_](Backward& /*back*/) { (*after)(); });
}

bool BackwardBracket::close(std::vector<Tensor>& outputs, std::function<void(bool)> before,
                            std::function<void()> after) const {
  std::vector<Tensor> passed;
  std::ranges::copy_if(outputs, std::back_inserter(passed), &Tensor::requires_grad);
  if (passed.empty()) return false;
  *after_ = std::move(after);
  const std::size_t count = passed.size();
  const Device device = passed[0].device();
  std::vector<Tensor> inputs = passed;
  inputs.push_back(opening_.to(device));  // so that backward goes on to the earlier marker

  Op op("before_backward", inputs);
  passed = op.finish(std::move(passed), [=, before = std::move(before)](Backward& back) {
    before(back.needs_grad(count));
    for (std::size_t i = 0; i < count; ++i) {
      if (back.has_grad(i)) back.add_grad(i, back.grad(i));
    }
    back.add_grad(count, empty({0}, {.device = device}));
  });
  auto replacement = passed.begin();
  for (Tensor& output : outputs) {
    if (!output.requires_grad()) continue;
    // The marker's result is an alias, but it replaces the output for good. So it counts as a view,
    // which limits in-place writes, only if the output was a view.
    const bool was_view = detail::impl_of(output).base != nullptr;
    output = was_view ? *replacement++ : detail::as_result(*replacement++);
  }
  return true;
}

}  // namespace shardgrad::autograd
