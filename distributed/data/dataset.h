#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <type_traits>
#include <utility>
#include <vector>

#include "shardgrad/autograd/tensor.h"

namespace shardgrad::dist {

/// Numbered samples. A sample is an input and a target, or any other number of tensors, so each
/// function below may return a pair or a vector.
class Dataset {
 public:
  /// The numbers of some samples, each from 0 to `size() - 1`.
  using Indices = std::vector<std::int64_t>;
  /// The tensors of one sample, or of several that are stacked along dimension 0.
  using Tensors = std::vector<Tensor>;
  /// Returns the inputs and the targets of the samples listed, each stacked along dimension 0.
  /// A loader's workers call it from several threads at once.
  using Fetch = std::function<std::pair<Tensor, Tensor>(const Indices& indices)>;

  Dataset(std::int64_t size, Fetch fetch);
  template <class FetchAll>
    requires std::is_invocable_r_v<Tensors, FetchAll&, const Indices&>
  Dataset(std::int64_t size, FetchAll fetch) : Dataset(size, Fetch()) {
    fetch_ = std::move(fetch);
  }
  /// Sample i is row i of each tensor. Tensors from `from_file` stay on disk.
  Dataset(std::initializer_list<Tensor> tensors);
  Dataset(const Tensor& inputs, const Tensor& targets) : Dataset{inputs, targets} {}

  /// `fetch` returns one sample, without a dimension of samples. In a loader, the random numbers
  /// that it draws depend on the step and the index, and so not on the layout.
  static Dataset per_sample(std::int64_t size,
                            std::function<std::pair<Tensor, Tensor>(std::int64_t index)> fetch);
  static Dataset per_sample(std::int64_t size, std::function<Tensors(std::int64_t index)> fetch);

  /// The number of samples.
  std::int64_t size() const { return size_; }
  /// Fetches these samples, with each of their tensors stacked along dimension 0. It throws for an
  /// index that is out of range.
  Tensors get_all(const Indices& indices) const;
  /// `get_all` as a pair of inputs and targets. It throws unless a sample has two tensors.
  std::pair<Tensor, Tensor> get(const Indices& indices) const;

  /// Passes the stacked samples through `transform` whenever they are fetched.
  Dataset map(std::function<std::pair<Tensor, Tensor>(const Tensor& inputs, const Tensor& targets)>
                  transform) const;
  Dataset map(std::function<Tensors(const Tensors&)> transform) const;
  /// Fetches each sample once and keeps it in memory. Put random augmentation after this.
  Dataset cache() const;

 private:
  std::int64_t size_;
  std::function<Tensors(const Indices&)> fetch_;
};

}  // namespace shardgrad::dist
