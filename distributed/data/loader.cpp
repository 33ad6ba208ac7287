#include "shardgrad/distributed/data/loader.h"

#include <algorithm>

#include "shardgrad/core/check.h"
#include "shardgrad/core/random.h"
#include "shardgrad/core/scoped.h"
#include "shardgrad/distributed/data/shuffle.h"

namespace shardgrad::dist {
namespace {

using detail::check;
using detail::derive_key;
using detail::Generator;

/// One of `parts` nearly equal shares of `total` samples; the first ones are the larger.
struct Share {
  Share(std::int64_t total, std::int64_t part, std::int64_t parts)
      : count(total / parts + (part < total % parts ? 1 : 0)),
        first(count == 0 ? 0 : total / parts * part + std::min(part, total % parts)),
        fraction(count == 0 ? 0 : static_cast<double>(count) / static_cast<double>(total)) {}

  /// An empty share gets the first sample as filler.
  std::int64_t end() const { return first + std::max<std::int64_t>(count, 1); }

  std::int64_t count;
  std::int64_t first;
  double fraction;
};

}  // namespace

Batch Batch::microbatch(std::int64_t index, std::int64_t count) const {
  check(index >= 0 && index < count, "microbatch: there is no part {} of {}", index, count);
  const Share share(samples, index, count);
  Batch part = *this;
  part.inputs = inputs.slice(0, share.first, share.end());
  part.targets = targets.slice(0, share.first, share.end());
  part.weight *= share.fraction;
  part.samples = share.count;
  part.first_sample_ += share.first;
  part.enter();
  return part;
}

void Batch::enter() const {
  Generator::current().enter_batch(detail::BatchPosition{step_, first_sample_, inputs.size(0)});
}

DataLoader::DataLoader(Dataset dataset, const ProcessGroup& group, DataLoaderOptions options)
    : dataset_(std::move(dataset)), options_(options), rank_(group.rank()), ranks_(group.size()) {
  check(options.global_batch > 0, "DataLoader: global_batch must be positive, got {}",
        options.global_batch);
  check(!options.endless || dataset_.size() > 0,
        "DataLoader: an endless loader needs at least one sample");
}

std::int64_t DataLoader::size() const {
  const bool short_batch = !options_.drop_last && dataset_.size() % options_.global_batch != 0;
  return dataset_.size() / options_.global_batch + (short_batch ? 1 : 0);
}

void DataLoader::set_epoch(std::int64_t epoch) {
  check(epoch >= 0, "set_epoch: the epoch cannot be negative, got {}", epoch);
  epoch_ = epoch;
}

Batch DataLoader::load(std::int64_t epoch, std::int64_t index) const {
  const std::int64_t size = dataset_.size();
  const std::int64_t start = index * options_.global_batch;
  const std::int64_t total =
      options_.endless ? options_.global_batch : std::min(options_.global_batch, size - start);
  const Share share(total, rank_, ranks_);
  std::vector<std::int64_t> indices;
  for (std::int64_t position = start + share.first; position < start + share.end(); ++position) {
    const std::uint64_t order = derive_key(options_.seed, epoch + position / size);
    indices.push_back(options_.shuffle ? detail::shuffled_index(position % size, size, order)
                                       : position % size);
  }

  Batch batch;
  batch.weight = static_cast<double>(ranks_ * share.count) / static_cast<double>(total);
  batch.samples = share.count;
  batch.step_ = derive_key(derive_key(options_.seed, epoch), index);
  batch.first_sample_ = share.first;
  // A dataset that augments its samples draws by their positions too, apart from the model's draws.
  Generator::current().enter_batch(
      detail::BatchPosition{~batch.step_, share.first, std::ssize(indices)});
  std::tie(batch.inputs, batch.targets) = dataset_.get(indices);
  batch.enter();
  return batch;
}

DataLoader::Iterator::Iterator(const DataLoader& loader, std::int64_t epoch)
    : loader_(&loader),
      epoch_(epoch),
      outer_random_scope_(std::make_shared<detail::Scoped<Generator::Batch>>(
          Generator::current().batch, Generator::Batch{})) {}

const Batch& DataLoader::Iterator::operator*() {
  if (!batch_) batch_ = loader_->load(epoch_, index_);
  return *batch_;
}

DataLoader::Iterator& DataLoader::Iterator::operator++() {
  batch_.reset();
  ++index_;
  return *this;
}

bool DataLoader::Iterator::operator==(std::default_sentinel_t /*end*/) const {
  return !loader_->options_.endless && index_ >= loader_->size();
}

}  // namespace shardgrad::dist
