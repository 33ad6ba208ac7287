#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <iterator>
#include <memory>
#include <optional>
#include <tuple>
#include <vector>

#include "shardgrad/autograd/serialize.h"
#include "shardgrad/distributed/data/dataset.h"
#include "shardgrad/distributed/groups/process_group.h"

namespace shardgrad::detail {
class LoaderState;
class Epoch;
}  // namespace shardgrad::detail

namespace shardgrad::dist {

/// This rank's share of one global batch. A batch of two tensors unpacks as `auto [inputs, targets,
/// weight]`.
class Batch {
 public:
  /// The dataset's first tensor, with a row for each sample.
  Tensor inputs;
  /// The dataset's second tensor; undefined if it has only one.
  Tensor targets;
  /// Multiply a mean loss by it, and the average over the ranks is the mean over the global batch.
  /// It is 1 unless the shares differ.
  double weight = 1;
  /// The samples in this share. If there are none, the tensors hold one filler sample, of weight 0,
  /// so that this rank runs the same collectives as the others.
  std::int64_t samples = 0;
  /// The samples in the shares of all ranks together.
  std::int64_t global_samples = 0;
  /// The loader's option `microbatch`. If that is set, only the batch's parts have tensors.
  std::int64_t microbatch_size = 0;

  /// With the loader's option `microbatch`, the number of parts, which is the same on every rank.
  /// Without it, 0.
  std::int64_t microbatches() const { return std::ssize(parts_); }
  /// Part `index` of `count`, weighted so that the parts' losses add up to this batch's. Until the
  /// next part or batch is taken, random ops such as dropout draw the numbers of this part's
  /// samples.
  Batch microbatch(std::int64_t index, std::int64_t count) const;

  /// A copy of the batch whose tensors are on `device`.
  Batch to(Device device) const;

  /// The dataset's tensors by their positions.
  const Tensor& operator[](std::size_t position) const;
  /// All of them, as in `auto [ids, labels, mask] = batch.unpack<3>()`.
  template <std::size_t Count>
  std::array<Tensor, Count> unpack() const {
    expect_tensors(Count);
    std::array<Tensor, Count> tensors;
    for (std::size_t i = 0; i < Count; ++i) tensors[i] = (*this)[i];
    return tensors;
  }

  /// Serves structured bindings: 0 is `inputs`, 1 is `targets` and 2 is `weight`.
  template <std::size_t Index>
  auto get() const {
    expect_own_tensors();
    if (!others_.empty()) expect_tensors(2);  // the weight would be taken for the third tensor
    return std::get<Index>(std::tie(inputs, targets, weight));
  }

 private:
  friend detail::Epoch;
  void enter() const;
  std::size_t tensor_count() const { return (targets.defined() ? 2 : 1) + others_.size(); }
  void expect_tensors(std::size_t count) const;
  void expect_own_tensors() const;
  /// A copy whose tensors have gone through `change`.
  Batch with_each(const std::function<Tensor(const Tensor&)>& change) const;

  std::vector<Tensor> others_;
  std::vector<Batch> parts_;
  std::uint64_t step_ = 0;
  std::int64_t first_sample_ = 0;  // within the global batch
  bool padded_ = false;
};

/// Which samples make up each of a `DataLoader`'s batches, and how they are fetched.
struct DataLoaderOptions {
  /// Samples per step over all ranks. It need not be a multiple of their number.
  std::int64_t global_batch = 1;
  /// A new order in each epoch, the same on every rank.
  bool shuffle = false;
  /// Seeds the order of the samples, and their random numbers inside the loop.
  std::uint64_t seed = 0;
  /// Skips an epoch's last batch if it is short.
  bool drop_last = false;
  /// Epochs run on into each other, so every batch is full and the loop ends only with `break`.
  bool endless = false;
  /// Threads that fetch ahead, and last as long as the loader. With none, the caller fetches.
  int num_workers = 0;
  /// How many batches each worker fetches ahead.
  int prefetch_factor = 2;
  /// Where batches are moved. Copies to a GPU go through pinned memory, and nobody waits for them.
  std::optional<Device> device;
  /// Faster ranks get more of each batch. It adds a small collective to each turn of the loop.
  bool balance = false;
  /// One for each sample. Samples are then drawn with replacement, each with a chance in proportion
  /// to its weight. An epoch still has as many draws as the dataset has samples.
  std::vector<double> sample_weights;
  /// Set it if samples are padded at the end of dimension 1, to a length that depends on the other
  /// samples in their batch. A position's dropout then does not depend on that length.
  bool padded = false;
  /// Cuts the global batch into microbatches of this many consecutive samples, and gives number c
  /// to rank c mod N. Each is fetched by itself, so it is the same on any number of ranks. An exact
  /// layout needs it.
  std::int64_t microbatch = 0;
};

/// Divides global batches among the ranks. Which samples make up a step, and the random numbers
/// that each of them meets inside the loop, do not depend on the number of ranks.
class DataLoader {
 public:
  DataLoader(Dataset dataset, const ProcessGroup& group, DataLoaderOptions options);

  /// A position in one loop over the loader, for a range-based `for`.
  class Iterator {
   public:
    /// The current batch. It waits until that has been fetched.
    const Batch& operator*();
    /// Goes on to the next batch. With the option `balance` it is a collective.
    Iterator& operator++();
    /// Whether the epoch has ended.
    bool operator==(std::default_sentinel_t /*end*/) const;

   private:
    friend DataLoader;
    explicit Iterator(std::shared_ptr<detail::Epoch> epoch) : epoch_(std::move(epoch)) {}

    std::shared_ptr<detail::Epoch> epoch_;
  };

  /// Each loop is the next epoch, or the rest of the one whose position was loaded.
  Iterator begin();
  /// What an iterator equals once its epoch has ended.
  static std::default_sentinel_t end() { return {}; }

  /// Batches per epoch.
  std::int64_t size() const;
  /// The epoch of the next loop.
  std::int64_t epoch() const;
  /// Makes the next loop that epoch, from its start. If it is the next epoch already, a loaded
  /// position is kept.
  void set_epoch(std::int64_t epoch);

  /// The position after the latest batch, in samples, so it loads on any number of ranks.
  StateDict state_dict() const;
  /// Makes the next loop go on from a saved position. It throws if the seed or the dataset's size
  /// differs.
  void load_state_dict(const StateDict& state);

 private:
  std::shared_ptr<detail::LoaderState> state_;
};

}  // namespace shardgrad::dist

/// @cond
template <>
struct std::tuple_size<shardgrad::dist::Batch> : std::integral_constant<std::size_t, 3> {};
template <std::size_t Index>
struct std::tuple_element<Index, shardgrad::dist::Batch>
    : std::tuple_element<Index, std::tuple<shardgrad::Tensor, shardgrad::Tensor, double>> {};
/// @endcond
