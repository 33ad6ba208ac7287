#pragma once

#include <chrono>
#include <cstdint>
#include <fstream>
#include <string>
#include <vector>

#include "shardgrad/distributed/state/hash.h"
#include "shardgrad/distributed/training/trainer.h"

namespace shardgrad::detail {

/// Shows a trainer's progress, redrawn on a terminal and as plain lines elsewhere, and writes its
/// JSON Lines log. One rank has one.
class Reporter {
 public:
  /// Without a `log_path` there is no log. `relayed` says that a launcher passes the output on.
  /// Such output looks like a terminal even if it ends in a file, so it gets plain lines.
  Reporter(std::int64_t total_steps, training::SpeedUnit unit, std::string log_path, bool relayed);
  Reporter(const Reporter&) = delete;
  Reporter& operator=(const Reporter&) = delete;
  ~Reporter() { end_line(); }

  /// Copies an earlier run's log to a free name, and returns that; empty if there is none to copy.
  std::string back_up_log() const;
  /// Whether the file at the log's path holds steps after `step`, or is not a log at all.
  bool log_holds_more_than(std::int64_t step) const;
  /// Opens the log, and keeps the lines of the first `steps_done` steps. If the run
  /// `validates_again`, the validation line of the last of those steps is dropped.
  void open_log(std::int64_t steps_done, bool validates_again);
  void step(const training::StepRecord& record, std::int64_t peak_bytes);
  void validation(std::int64_t step, const training::Scores& scores, bool best);
  void finish(const training::Scores& scores, const std::vector<std::int64_t>& peak_bytes,
              const std::optional<dist::WeightsHash>& hash);
  void say(const std::string& text);
  void warn(const std::string& text);

 private:
  using Clock = std::chrono::steady_clock;
  void log(const std::string& line);
  void end_line();

  std::int64_t total_steps_;
  training::SpeedUnit unit_;
  std::string log_path_;
  std::ofstream log_;
  bool on_terminal_;
  bool line_open_ = false;

  // Since the last display.
  Clock::time_point shown_at_ = Clock::now();
  std::int64_t steps_ = 0;
  std::int64_t samples_ = 0;
  double loss_sum_ = 0;
  double ms_ = 0;
};

}  // namespace shardgrad::detail
