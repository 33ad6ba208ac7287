#pragma once

#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

#include "shardgrad/autograd/tensor.h"

namespace shardgrad::dist {

/// Numbered samples, each an input and a target.
class Dataset {
 public:
  /// Returns the inputs and the targets of the samples listed, each stacked along dimension 0.
  /// A loader's workers call it from several threads at once.
  using Fetch = std::function<std::pair<Tensor, Tensor>(const std::vector<std::int64_t>& indices)>;

  Dataset(std::int64_t size, Fetch fetch);
  /// Sample i is `inputs[i]` and `targets[i]`. Tensors from `from_file` stay on disk.
  Dataset(const Tensor& inputs, const Tensor& targets);

  /// `fetch` returns one sample's input and target, without a dimension of samples. In a loader,
  /// the random numbers that it draws depend on the step and the index, and so not on the layout.
  static Dataset per_sample(std::int64_t size,
                            std::function<std::pair<Tensor, Tensor>(std::int64_t index)> fetch);

  std::int64_t size() const { return size_; }
  std::pair<Tensor, Tensor> get(const std::vector<std::int64_t>& indices) const;

  /// Passes the stacked samples through `transform` whenever they are fetched.
  Dataset map(std::function<std::pair<Tensor, Tensor>(const Tensor& inputs, const Tensor& targets)>
                  transform) const;
  /// Fetches each sample once and keeps it in memory. Put random augmentation after this.
  Dataset cache() const;

 private:
  std::int64_t size_;
  Fetch fetch_;
};

}  // namespace shardgrad::dist
