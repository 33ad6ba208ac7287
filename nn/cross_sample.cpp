#include "shardgrad/nn/cross_sample.h"

#include "shardgrad/autograd/op.h"
#include "shardgrad/autograd/ops/elementwise.h"
#include "shardgrad/core/random.h"

namespace shardgrad::nn {

Tensor CrossSampleModule::sum_over_batch(const Tensor& own_sum) const {
  const auto& position = detail::Generator::current().batch.position;
  const Tensor counted = position && position->filler ? own_sum * 0 : own_sum;
  const auto add_up = sum_over_ranks();
  autograd::Op op("sum_over_batch", {counted});
  // Every rank's loss depends on the sum, so the gradients are summed too.
  return op.finish(add_up(counted),
                   [add_up](autograd::Backward& back) { back.add_grad(0, add_up(back.grad())); });
}

RankSum CrossSampleModule::sum_over_ranks() const {
  return [all_reduce = all_reduce_,
          label = "the batch statistics of '" + path() + "'"](const Tensor& own) {
    if (!all_reduce) return own;
    Tensor total = own.clone();
    all_reduce(total, label);
    return total;
  };
}

std::vector<CrossSampleModule*> cross_sample_modules(Module& model) {
  std::vector<CrossSampleModule*> found;
  model.apply([&](Module& module) {
    if (auto* crossing = dynamic_cast<CrossSampleModule*>(&module)) found.push_back(crossing);
  });
  return found;
}

}  // namespace shardgrad::nn
