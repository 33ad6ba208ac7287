#pragma once

#include <chrono>
#include <cstdint>
#include <fstream>
#include <optional>
#include <string>
#include <vector>

namespace samples {

struct StepRecord {
  std::int64_t step;
  double loss;
  double grad_norm;
  double lr;
  double ms;
  std::int64_t items;  // tokens or samples, over all ranks
  bool skipped;        // by loss scaling
  std::int64_t peak_bytes;
};

struct Scores {
  std::optional<double> loss;
  std::optional<double> accuracy;
};

/// Shows progress, redrawn on a terminal and as plain lines elsewhere, and writes the JSON Lines
/// log.
class Reporter {
 public:
  /// `unit` names the items. Without a `log_path` there is no log. A launcher that relays the
  /// output poses as a terminal even when it writes to a file.
  Reporter(std::int64_t total_steps, std::string unit, std::string log_path, bool relayed);
  Reporter(const Reporter&) = delete;
  Reporter& operator=(const Reporter&) = delete;
  ~Reporter() { end_line(); }

  /// Keeps the lines of the steps that a resumed run has behind it.
  void open_log(std::int64_t steps_done);
  void step(const StepRecord& record);
  void say(const std::string& text);
  void finish(const Scores& scores, const std::vector<std::int64_t>& peak_bytes);

 private:
  using Clock = std::chrono::steady_clock;
  void log(const std::string& line);
  void end_line();

  std::int64_t total_steps_;
  std::string unit_;
  std::string log_path_;
  std::ofstream log_;
  bool on_terminal_;
  bool line_open_ = false;

  // Since the last display.
  Clock::time_point shown_at_ = Clock::now();
  std::int64_t steps_ = 0;
  std::int64_t items_ = 0;
  double loss_sum_ = 0;
  double ms_ = 0;
};

}  // namespace samples
