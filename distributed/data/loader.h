#pragma once

#include <cstdint>
#include <iterator>
#include <memory>
#include <optional>
#include <tuple>

#include "shardgrad/distributed/data/dataset.h"
#include "shardgrad/distributed/process_group.h"

namespace shardgrad::dist {

/// This rank's share of one global batch. It unpacks as `auto [inputs, targets, weight]`.
class Batch {
 public:
  Tensor inputs;
  Tensor targets;
  /// Multiply a mean loss by it, and the average over the ranks is the mean over the global batch.
  /// It is 1 unless the shares differ.
  double weight = 1;
  /// 0 if the share is empty. The tensors then hold one filler sample, of weight 0, so that this
  /// rank runs the same collectives as the others.
  std::int64_t samples = 0;

  /// Part `index` of `count`, weighted so that the parts' losses add up to this batch's.
  /// Random numbers follow it until the next part or batch is taken.
  Batch microbatch(std::int64_t index, std::int64_t count) const;

  template <std::size_t Index>
  auto get() const {
    return std::get<Index>(std::tie(inputs, targets, weight));
  }

 private:
  friend class DataLoader;
  void enter() const;

  std::uint64_t step_ = 0;
  std::int64_t first_sample_ = 0;  // within the global batch
};

struct DataLoaderOptions {
  /// Samples per step over all ranks. It need not be a multiple of their number.
  std::int64_t global_batch = 1;
  /// A new order in each epoch, the same on every rank.
  bool shuffle = false;
  std::uint64_t seed = 0;
  /// Skips an epoch's last batch if it is short.
  bool drop_last = false;
  /// Epochs run on into each other, so every batch is full and the loop ends only with `break`.
  bool endless = false;
};

/// Divides global batches among the ranks. Which samples make up a step, and the random numbers
/// that each of them meets inside the loop, do not depend on the number of ranks.
class DataLoader {
 public:
  DataLoader(Dataset dataset, const ProcessGroup& group, DataLoaderOptions options);

  class Iterator {
   public:
    const Batch& operator*();
    Iterator& operator++();
    bool operator==(std::default_sentinel_t /*end*/) const;

   private:
    friend DataLoader;
    explicit Iterator(const DataLoader& loader, std::int64_t epoch);

    const DataLoader* loader_;
    std::int64_t epoch_;
    std::int64_t index_ = 0;
    std::optional<Batch> batch_;
    std::shared_ptr<void> outer_random_scope_;  // put back when the loop ends
  };

  /// Each loop is the next epoch.
  Iterator begin() { return Iterator(*this, epoch_++); }
  static std::default_sentinel_t end() { return {}; }
  /// Batches per epoch.
  std::int64_t size() const;
  void set_epoch(std::int64_t epoch);

 private:
  Batch load(std::int64_t epoch, std::int64_t index) const;

  Dataset dataset_;
  DataLoaderOptions options_;
  int rank_;
  int ranks_;
  std::int64_t epoch_ = 0;
};

}  // namespace shardgrad::dist

template <>
struct std::tuple_size<shardgrad::dist::Batch> : std::integral_constant<std::size_t, 3> {};
template <std::size_t Index>
struct std::tuple_element<Index, shardgrad::dist::Batch>
    : std::tuple_element<Index, std::tuple<shardgrad::Tensor, shardgrad::Tensor, double>> {};
