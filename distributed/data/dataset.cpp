#include "shardgrad/distributed/data/dataset.h"

#include <mutex>
#include <unordered_map>

#include "shardgrad/autograd/ops/creation.h"
#include "shardgrad/autograd/ops/indexing.h"
#include "shardgrad/core/check.h"
#include "shardgrad/core/random.h"
#include "shardgrad/core/scoped.h"

namespace shardgrad::dist {

using detail::check;

namespace {

Dataset::Tensors both_of(const std::pair<Tensor, Tensor>& pair) {
  return {pair.first, pair.second};
}

/// Joins the samples' first tensors, their second tensors, and so on.
Dataset::Tensors join_samples(const std::vector<Dataset::Tensors>& samples,
                              Tensor (*join)(const std::vector<Tensor>&, std::int64_t dim)) {
  check(!samples.empty(), "Dataset: asked for no samples, so their shapes are unknown");
  std::vector<Dataset::Tensors> columns(samples[0].size());
  for (const Dataset::Tensors& sample : samples) {
    check(sample.size() == columns.size(), "Dataset: one sample has {} tensors, and another {}",
          columns.size(), sample.size());
    for (std::size_t i = 0; i < sample.size(); ++i) columns[i].push_back(sample[i]);
  }
  Dataset::Tensors joined;
  for (const Dataset::Tensors& column : columns) joined.push_back(join(column, 0));
  return joined;
}

}  // namespace

Dataset::Dataset(std::int64_t size, Fetch fetch)
    : size_(size), fetch_([fetch = std::move(fetch)](const Indices& indices) {
        return both_of(fetch(indices));
      }) {
  check(size >= 0, "Dataset: the size cannot be negative, got {}", size);
}

Dataset::Dataset(std::initializer_list<Tensor> tensors) {
  check(tensors.size() > 0, "Dataset: a sample needs at least one tensor");
  const Tensor& first = *tensors.begin();
  Tensors kept;
  for (const Tensor& tensor : tensors) {
    check(tensor.dim() > 0 && tensor.size(0) == first.size(0),
          "Dataset: every tensor must have one row per sample, got {} and {}", first.shape(),
          tensor.shape());
    kept.push_back(tensor.detach().contiguous());
  }
  size_ = first.size(0);
  fetch_ = [kept](const Indices& indices) {
    const Tensor rows = from_data(indices);
    Tensors samples = kept;
    for (Tensor& tensor : samples) tensor = index_select(tensor, 0, rows.to(tensor.device()));
    return samples;
  };
}

Dataset Dataset::per_sample(std::int64_t size,
                            std::function<std::pair<Tensor, Tensor>(std::int64_t)> fetch) {
  return per_sample(
      size, [fetch = std::move(fetch)](std::int64_t index) { return both_of(fetch(index)); });
}

Dataset Dataset::per_sample(std::int64_t size, std::function<Tensors(std::int64_t)> fetch) {
  return {size, [fetch = std::move(fetch)](const Indices& indices) {
            std::vector<Tensors> samples;
            for (const std::int64_t index : indices) {
              const detail::SampleScope numbers(index);
              samples.push_back(fetch(index));
            }
            return join_samples(samples, stack);
          }};
}

Dataset::Tensors Dataset::get_all(const Indices& indices) const {
  for (const std::int64_t index : indices)
    check(index >= 0 && index < size_, "Dataset: index {} is out of range for size {}", index,
          size_);
  Tensors samples = fetch_(indices);
  check(!samples.empty(), "Dataset: a sample needs at least one tensor");
  for (const Tensor& part : samples) {
    check(part.dim() > 0 && part.size(0) == std::ssize(indices),
          "Dataset: asked for {} samples, got shape {}", indices.size(), part.shape());
  }
  return samples;
}

std::pair<Tensor, Tensor> Dataset::get(const Indices& indices) const {
  const Tensors samples = get_all(indices);
  check(samples.size() == 2,
        "Dataset: a sample of {} tensors is not a pair; use get_all, or map a vector of tensors",
        samples.size());
  return {samples[0], samples[1]};
}

Dataset Dataset::map(
    std::function<std::pair<Tensor, Tensor>(const Tensor&, const Tensor&)> transform) const {
  return {size_, [source = *this, transform = std::move(transform)](const Indices& indices) {
            return std::apply(transform, source.get(indices));
          }};
}

Dataset Dataset::map(std::function<Tensors(const Tensors&)> transform) const {
  return {size_, [source = *this, transform = std::move(transform)](const Indices& indices) {
            return transform(source.get_all(indices));
          }};
}

Dataset Dataset::cache() const {
  struct Entry {
    std::mutex mutex;
    Tensors sample;
  };
  struct Cache {
    std::mutex mutex;
    std::unordered_map<std::int64_t, Entry> entries;

    Entry& operator[](std::int64_t index) {
      const std::scoped_lock lock(mutex);
      return entries[index];
    }
  };
  // The step in which a sample is first fetched depends on the rank. So the random numbers of that
  // fetch depend only on the seed and the sample's index.
  const auto fetch = [source = *this,
                      seed = detail::Generator::current().counters.seed](std::int64_t index) {
    detail::Generator numbers{.counters = {seed}};
    numbers.enter_batch(detail::BatchPosition{detail::derive_key(source.size(), index)});
    const detail::Scoped own_numbers(detail::Generator::current(), numbers);
    return source.get_all({index});
  };
  return {size_, [source = *this, fetch, kept = std::make_shared<Cache>()](const Indices& indices) {
            if (indices.empty()) return source.get_all(indices);
            std::vector<Tensors> samples;
            for (const std::int64_t index : indices) {
              Entry& entry = (*kept)[index];
              const std::scoped_lock lock(entry.mutex);
              if (entry.sample.empty()) entry.sample = fetch(index);
              samples.push_back(entry.sample);
            }
            return join_samples(samples, cat);
          }};
}

}  // namespace shardgrad::dist
