#include "shardgrad/distributed/data/dataset.h"

#include <mutex>
#include <unordered_map>

#include "shardgrad/autograd/ops/creation.h"
#include "shardgrad/autograd/ops/indexing.h"
#include "shardgrad/core/check.h"
#include "shardgrad/core/random.h"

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

Dataset Dataset::per_sample(std::int64_t size,
                            std::function<std::pair<Tensor, Tensor>(std::int64_t)> fetch) {
  return {size, [fetch = std::move(fetch)](const std::vector<std::int64_t>& indices) {
            std::vector<Tensor> inputs;
            std::vector<Tensor> targets;
            for (const std::int64_t index : indices) {
              const detail::SampleScope numbers(index);
              const auto [input, target] = fetch(index);
              inputs.push_back(input);
              targets.push_back(target);
            }
            return std::pair(stack(inputs), stack(targets));
          }};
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

Dataset Dataset::map(
    std::function<std::pair<Tensor, Tensor>(const Tensor&, const Tensor&)> transform) const {
  return {size_, [source = *this,
                  transform = std::move(transform)](const std::vector<std::int64_t>& indices) {
            return std::apply(transform, source.get(indices));
          }};
}

Dataset Dataset::cache() const {
  struct Entry {
    std::mutex mutex;
    std::pair<Tensor, Tensor> sample;
  };
  struct Cache {
    std::mutex mutex;
    std::unordered_map<std::int64_t, Entry> entries;

    Entry& operator[](std::int64_t index) {
      const std::scoped_lock lock(mutex);
      return entries[index];
    }
  };
  return {size_, [source = *this,
                  kept = std::make_shared<Cache>()](const std::vector<std::int64_t>& indices) {
            if (indices.empty()) return source.get(indices);
            std::vector<Tensor> inputs;
            std::vector<Tensor> targets;
            for (const std::int64_t index : indices) {
              Entry& entry = (*kept)[index];
              const std::scoped_lock lock(entry.mutex);
              if (!entry.sample.first.defined()) entry.sample = source.get({index});
              inputs.push_back(entry.sample.first);
              targets.push_back(entry.sample.second);
            }
            return std::pair(cat(inputs), cat(targets));
          }};
}

}  // namespace shardgrad::dist
