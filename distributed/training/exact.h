#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "shardgrad/distributed/training/model.h"

// What an exact run depends on, and the guards against what would break it unnoticed.
namespace shardgrad::detail {

/// A collective. It throws unless all ranks run the same build on the same kind of processor.
void check_ranks_are_alike(const dist::ProcessGroup& world, Device device);

/// From now on BatchNorm, or a module like it, throws when it asks for a sum over the batch.
void refuse_batch_statistics(nn::Module& model);

/// Notices a forward that writes to a buffer, which would then depend on the rank's microbatches.
class BufferWatch {
 public:
  explicit BufferWatch(const nn::Module& model);
  void check_unchanged() const;

 private:
  const nn::Module& model_;
  std::map<std::string, std::pair<Tensor, std::uint64_t>> seen_;  // with their versions
};

/// The part of a checkpoint that says under which conditions its bits can be repeated.
class ExactRecord {
 public:
  explicit ExactRecord(const training::DistributedModel& model);

  StateDict state_dict() const;
  void load_state_dict(const StateDict& state);
  /// After loading: each reason why this run's bits may differ from those of a run that had never
  /// stopped.
  std::vector<std::string> differences() const;

 private:
  using Conditions = std::map<std::string, std::string>;  // empty unless the run is exact
  Conditions own_;
  Conditions saved_;
};

}  // namespace shardgrad::detail
