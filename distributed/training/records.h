#pragma once

#include <optional>
#include <string>

#include "shardgrad/distributed/training/trainer.h"

// What a trainer adds to a checkpoint, beside the state of the model, optimizer and loader.
namespace shardgrad::detail {

struct ValidationRecord {
  StateDict state_dict() const;
  void load_state_dict(const StateDict& state);

  std::string best_by;
  std::int64_t last_step = 0;
  std::optional<double> best;
};

/// A checksum of the training data, by which a resumed run notices that it has other data.
struct DataRecord {
  /// Computes the checksum from the task's `data_id`, or else from evenly spread samples.
  void measure(const training::Task& task);
  StateDict state_dict() const;
  void load_state_dict(const StateDict& state);
  bool has_changed() const { return checksum && saved && checksum != saved; }

  std::optional<std::int64_t> checksum;  // on rank 0
  std::optional<std::int64_t> saved;
};

/// Fetches samples with a generator of their own, so that the run's random numbers do not change.
std::vector<Tensor> peek(const dist::Dataset& data, const dist::Dataset::Indices& indices);

}  // namespace shardgrad::detail
