#include "shardgrad/distributed/data/dataset.h"

#include "shardgrad/autograd/ops/creation.h"
#include "shardgrad/autograd/ops/indexing.h"
#include "shardgrad/core/check.h"

namespace shardgrad::dist {

using detail::check;

Dataset::Dataset(std::int64_t size, Fetch fetch) : size_(size), fetch_(std::move(fetch)) {
  check(size >= 0, "Dataset: the size cannot be negative, got {}", size);
}

Dataset::Dataset(const Tensor& inputs, const Tensor& targets)
    : size_(inputs.dim() > 0 ? inputs.size(0) : 0) {
  check(inputs.dim() > 0 && targets.dim() > 0 && targets.size(0) == size_,
        "Dataset: inputs and targets must have one row per sample, got {} and {}", inputs.shape(),
        targets.shape());
  fetch_ = [x = inputs.detach().contiguous(),
            y = targets.detach().contiguous()](const std::vector<std::int64_t>& indices) {
    const Tensor rows = from_data(indices);
    return std::pair(index_select(x, 0, rows.to(x.device())),
                     index_select(y, 0, rows.to(y.device())));
  };
}

std::pair<Tensor, Tensor> Dataset::get(const std::vector<std::int64_t>& indices) const {
  for (const std::int64_t index : indices)
    check(index >= 0 && index < size_, "Dataset: index {} is out of range for size {}", index,
          size_);
  std::pair<Tensor, Tensor> samples = fetch_(indices);
  for (const Tensor& part : {samples.first, samples.second}) {
    check(part.dim() > 0 && part.size(0) == std::ssize(indices),
          "Dataset: asked for {} samples, got shape {}", indices.size(), part.shape());
  }
  return samples;
}

}  // namespace shardgrad::dist
