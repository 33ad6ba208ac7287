#include "shardgrad/distributed/strategies/tensor_parallel/layers.h"

#include <cmath>

#include "shardgrad/autograd/ops/creation.h"
#include "shardgrad/autograd/ops/elementwise.h"
#include "shardgrad/autograd/ops/indexing.h"
#include "shardgrad/autograd/ops/reductions.h"
#include "shardgrad/autograd/ops/support.h"
#include "shardgrad/core/random.h"
#include "shardgrad/distributed/data/share.h"
#include "shardgrad/distributed/groups/differentiable.h"

namespace shardgrad::detail {
namespace {

class Layer : public SplitLayer {
 public:
  explicit Layer(dist::ProcessGroup ranks) : group(std::move(ranks)) {}

  Tensor embedding(const Tensor& /*indices*/, const Tensor& /*weight*/) const override {
    fail("embedding: a split weight must be split by vocabulary");
  }
  Tensor linear_cross_entropy(const Tensor& /*x*/, const Tensor& /*weight*/,
                              const Tensor& /*targets*/, const Tensor& /*bias*/,
                              CrossEntropyOptions /*options*/) const override {
    fail("linear_cross_entropy: a split weight must be split by vocabulary");
  }

 protected:
  static Tensor own_product(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
                            Activation activation = Activation::none) {
    const Scoped own_part(computing, true);
    return shardgrad::linear(x, weight, bias, activation);
  }

  dist::ProcessGroup group;
};

class Columns final : public Layer {
 public:
  using Layer::Layer;

  Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias,
                Activation activation) const override {
    Generator::current().split = {group.rank(), group.size(), weight.size(0)};
    return own_product(enter_parallel(x, group), weight, bias, activation);
  }
};

class Rows final : public Layer {
 public:
  using Layer::Layer;

  Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias,
                Activation activation) const override {
    Generator::current().split = {};
    Tensor sum = sum_parallel(own_product(x, weight), group);
    if (bias.defined())
      sum = (sum + bias).to(sum.dtype());  // after the sum, so that it counts once
    if (activation == Activation::none) return sum;
    return activation == Activation::relu ? relu(sum) : gelu(sum, "tanh");
  }
};

class Vocabulary final : public Layer {
 public:
  Vocabulary(const dist::ProcessGroup& ranks, std::int64_t tokens)
      : Layer(ranks), tokens_(tokens), own_(Share::equal(tokens, ranks.rank(), ranks.size())) {}

  Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias,
                Activation activation) const override {
    // Parts may differ by one token, and a gather needs equal ones.
    const std::int64_t longest = ceil_div(tokens_, group.size());
    const Tensor logits = own_product(enter_parallel(x, group), weight, bias, activation);
    std::vector<Tensor> parts =
        gather_parallel(padded(logits, longest), group, -1).split(longest, -1);
    for (int rank = 0; rank < group.size(); ++rank)
      parts[rank] = parts[rank].slice(-1, 0, Share::equal(tokens_, rank, group.size()).count);
    return cat(parts, -1);
  }

  Tensor embedding(const Tensor& indices, const Tensor& weight) const override {
    const auto [places, here] = locate("embedding", indices);
    const Scoped own_part(computing, true);
    const Tensor table =
        own_.count > 0 ? weight : padded(weight.transpose(0, 1), 1).transpose(0, 1);
    return sum_parallel(where(here.unsqueeze(-1), shardgrad::embedding(places, table), 0), group);
  }

  /// Three numbers for each target travel, whatever the number of tokens.
  Tensor linear_cross_entropy(const Tensor& x, const Tensor& weight, const Tensor& targets,
                              const Tensor& bias, CrossEntropyOptions options) const override {
    const Tensor counted = targets != options.ignore_index;
    const auto [places, here] = locate("linear_cross_entropy", where(counted, targets, 0));
    const Tensor product = own_product(enter_parallel(x, group), weight, bias);
    const Tensor logits = product.to(compute_type(product.dtype()));

    const Tensor of_target =
        where(here, gather(padded(logits, 1), -1, places.unsqueeze(-1)).squeeze(-1), 0);
    const Tensor all = gather_parallel(
        stack({logsumexp(logits, -1), of_target, sum(logits, -1)}).unsqueeze(0), group);
    const double smoothing = options.label_smoothing;
    Tensor expected = (1 - smoothing) * sum(all.select(1, 1), 0);
    if (smoothing > 0)
      expected = expected + smoothing / static_cast<double>(tokens_) * sum(all.select(1, 2), 0);

    Tensor losses = where(counted, logsumexp(all.select(1, 0), 0) - expected, 0);
    if (options.reduction != Reduction::none) losses = sum(losses);
    if (options.reduction == Reduction::mean) losses = losses / maximum(sum(counted), 1);
    return losses.to(widened(product));
  }

 private:
  /// With zeros after the last dimension's values, up to `least`.
  static Tensor padded(const Tensor& x, std::int64_t least) {
    if (x.size(-1) >= least) return x;
    Shape rest = x.shape();
    rest[-1] = least - x.size(-1);
    return cat({x, zeros(rest, {.dtype = x.dtype(), .device = x.device()})}, -1);
  }

  /// The places of ids in this rank's part, or 0, and whether they are there.
  std::pair<Tensor, Tensor> locate(const char* op, const Tensor& ids) const {
    // An id that no rank has must not pass for zeros, so look all up in a table of the whole size.
    const Array wide = kernels::contiguous(index_array(op, ids));
    const Shape list{1, wide.numel(), 1};
    kernels::launch(ids.device(),
                    kernels::Gather{op, kernels::zeros({1, tokens_, 1}, uint8, ids.device()),
                                    wide.view(list), Array(list, uint8, ids.device())});
    const Tensor places = wrap(wide) - own_.first;
    const Tensor here = (places >= 0) & (places < own_.count);
    return {where(here, places, 0), here};
  }

  std::int64_t tokens_;
  Share own_;
};

}  // namespace

std::shared_ptr<const SplitLayer> column_parallel(const dist::ProcessGroup& group) {
  return std::make_shared<Columns>(group);
}

std::shared_ptr<const SplitLayer> row_parallel(const dist::ProcessGroup& group) {
  return std::make_shared<Rows>(group);
}

std::shared_ptr<const SplitLayer> vocabulary_parallel(const dist::ProcessGroup& group,
                                                      std::int64_t tokens) {
  return std::make_shared<Vocabulary>(group, tokens);
}

}  // namespace shardgrad::detail
