#pragma once

#include "shardgrad/autograd/ops/losses.h"
#include "shardgrad/autograd/ops/products.h"
#include "shardgrad/autograd/tensor_impl.h"

namespace shardgrad::detail {

/// How the three ops that take a layer's weight compute when tensor parallelism has split it. They
/// ask the weight, so one definition of a model serves every layout.
class SplitLayer {
 public:
  /// Null for a whole weight, and while a split layer is computing on its own part.
  static const SplitLayer* of(const Tensor& weight) {
    const TensorImpl& own = impl_of(weight);
    const auto& placement = (own.base ? *own.base : own).placement;
    return placement && !computing ? placement->layer.get() : nullptr;
  }

  SplitLayer() = default;
  SplitLayer(const SplitLayer&) = delete;
  SplitLayer& operator=(const SplitLayer&) = delete;
  virtual ~SplitLayer() = default;

  virtual Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias,
                        Activation activation) const = 0;
  virtual Tensor embedding(const Tensor& indices, const Tensor& weight) const = 0;
  virtual Tensor linear_cross_entropy(const Tensor& x, const Tensor& weight, const Tensor& targets,
                                      const Tensor& bias, CrossEntropyOptions options) const = 0;

 protected:
  static inline thread_local bool computing = false;
};

}  // namespace shardgrad::detail
