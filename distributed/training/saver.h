#pragma once

#include <functional>
#include <future>
#include <optional>
#include <string>

#include "shardgrad/distributed/training/trainer.h"

namespace shardgrad::detail {

/// Writes a trainer's outputs so that one that fails does not cost the others. A failure is shown
/// at once and fails the program at its end. The calls are collectives.
class Saver {
 public:
  using Warn = std::function<void(const std::string&)>;
  Saver(const dist::ProcessGroup& world, const training::Settings& settings, Warn warn);
  Saver(const Saver&) = delete;
  Saver& operator=(const Saver&) = delete;
  ~Saver() { confirm(true); }

  dist::Checkpointer& checkpoints() { return checkpoints_; }

  // These return whether they succeeded.
  bool attempt(const std::function<void()>& write);
  bool save(std::int64_t step, bool best);
  bool finish_background_save();

  /// Starts a save whose checkpoint appears only after `confirm(true)`. `confirm` is not a
  /// collective.
  void save_in_background(std::int64_t step, bool best);
  void confirm(bool weights_are_sound);
  bool awaits_confirmation() const { return confirmation_.has_value(); }

 private:
  dist::ProcessGroup world_;
  std::string folder_;
  Warn warn_;
  dist::Checkpointer checkpoints_;
  std::optional<std::promise<bool>> confirmation_;
  bool writing_ = false;
};

}  // namespace shardgrad::detail
