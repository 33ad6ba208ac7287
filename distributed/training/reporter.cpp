#include "shardgrad/distributed/training/reporter.h"

#include <unistd.h>

#include <cerrno>
#include <cinttypes>
#include <cstring>

#include "shardgrad/core/check.h"
#include "shardgrad/core/json.h"
#include "shardgrad/distributed/launching/late_failure.h"

namespace shardgrad::detail {
namespace {

using namespace std::chrono_literals;

/// Unlike fmt::print, it does not throw when the terminal or the pipe has gone.
void show(const std::string& text, std::FILE* stream = stdout) {
  std::fwrite(text.data(), 1, text.size(), stream);
  std::fflush(stream);
}

std::string clock_time(double seconds) {
  const auto whole = static_cast<std::int64_t>(seconds);
  return fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}

double megabytes(std::int64_t bytes) { return static_cast<double>(bytes) / 1e6; }

std::string logged_loss(const training::Scores& scores) {
  return scores.contains("val_loss") ? to_json_text(scores.at("val_loss")) : "null";
}

std::string logged_metrics(const training::Scores& scores) {
  std::string members;
  for (const auto& [name, value] : scores) {
    if (name != "val_loss") members += ',' + to_json_text(name) + ':' + to_json_text(value);
  }
  return members;
}

std::string logged_hashes(const dist::WeightsHash& hash) {
  std::string tensors;
  for (const auto& [name, digits] : hash.tensors)
    tensors += (tensors.empty() ? "" : ",") + to_json_text(name) + ':' + to_json_text(digits);
  return fmt::format(R"(,"weights_hash":"{}","tensor_hashes":{{{}}})", hash.whole, tensors);
}

/// For a person: "test_accuracy" of 0.5 reads "held-out accuracy 50.00%".
std::string shown_scores(const training::Scores& scores, const char* separator) {
  std::string text = scores.contains("val_loss")
                         ? fmt::format("validation loss {:.4f}", scores.at("val_loss"))
                         : "no validation samples";
  for (const auto& [name, value] : scores) {
    if (name == "val_loss") continue;
    const bool prefixed = name.starts_with("test_") || name.starts_with("val_");
    text +=
        fmt::format("{}held-out {} {}", separator, name.substr(prefixed ? name.find('_') + 1 : 0),
                    name.ends_with("accuracy") ? fmt::format("{:.2f}%", 100 * value)
                                               : fmt::format("{:.4g}", value));
  }
  return text;
}

std::optional<std::int64_t> step_in(const std::string& line) {
  std::int64_t step = 0;
  if (std::sscanf(line.c_str(), R"({ "step" : %18)" SCNd64, &step) != 1) return std::nullopt;
  return step;
}

bool is_validation(const std::string& line) { return line.find("val_loss") != std::string::npos; }

}  // namespace

Reporter::Reporter(std::int64_t total_steps, training::SpeedUnit unit, std::string log_path,
                   bool relayed)
    : total_steps_(total_steps),
      unit_(std::move(unit)),
      log_path_(std::move(log_path)),
      on_terminal_(!relayed && isatty(STDOUT_FILENO) == 1) {}

std::string Reporter::back_up_log() const {
  std::error_code error;
  if (!std::filesystem::is_regular_file(log_path_, error) || std::filesystem::is_empty(log_path_))
    return {};
  for (int number = 1;; ++number) {
    std::string copy = fmt::format("{}.{}", std::filesystem::canonical(log_path_).string(), number);
    if (std::filesystem::exists(copy, error)) continue;
    std::filesystem::copy_file(log_path_, copy, error);
    check(!error, "cannot copy the earlier log to {}: {}", copy, error.message());
    return copy;
  }
}

bool Reporter::log_holds_more_than(std::int64_t step) const {
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(log_path_, ignored)) return false;
  std::ifstream earlier(log_path_);
  for (std::string line; std::getline(earlier, line);) {
    const bool cut_short = earlier.eof() && line.size() < 16 && line.starts_with('{');
    const std::optional<std::int64_t> logged = step_in(line);
    if (logged ? *logged > step : !cut_short && !is_validation(line)) return true;
  }
  return false;
}

void Reporter::open_log(std::int64_t steps_done, bool validates_again) {
  if (log_path_.empty()) return;
  std::error_code ignored;
  const bool continues = steps_done > 0 && std::filesystem::is_regular_file(log_path_, ignored);
  if (continues) {
    std::ifstream earlier(log_path_);
    std::uintmax_t kept = 0;
    for (std::string line; std::getline(earlier, line) && !earlier.eof(); kept += line.size() + 1) {
      const std::optional<std::int64_t> step = step_in(line);
      if (!step || *step > steps_done) break;
      if (validates_again && *step == steps_done && is_validation(line)) break;
    }
    std::filesystem::resize_file(log_path_, kept, ignored);
  }
  log_.open(log_path_, continues ? std::ios::app : std::ios::trunc);
  const int reason = errno;
  check(log_.good(), "cannot write {}: {}", log_path_, std::strerror(reason));
}

void Reporter::step(const training::StepRecord& record, std::int64_t peak_bytes) {
  log(fmt::format(R"({{"step":{},"loss":{},"grad_norm":{},"lr":{},"ms":{}{}}})", record.step,
                  to_json_text(record.loss), to_json_text(record.grad_norm),
                  to_json_text(record.lr), to_json_text(record.ms),
                  record.skipped ? R"(,"skipped":true)" : ""));

  ++steps_;
  samples_ += record.samples;
  loss_sum_ += record.loss;
  ms_ += record.ms;
  const bool due = Clock::now() - shown_at_ > (on_terminal_ ? 250ms : 3s);
  if (!due && record.step != 1 && record.step != total_steps_) return;

  const auto steps = static_cast<double>(steps_);
  const std::string text = fmt::format(
      "step {}/{}  loss {:.4f}  {:.0f} {}/s  ETA {}  memory {:.0f} MB", record.step, total_steps_,
      loss_sum_ / steps, 1e3 * static_cast<double>(samples_ * unit_.per_sample) / ms_, unit_.name,
      clock_time(static_cast<double>(total_steps_ - record.step) * ms_ / steps / 1e3),
      megabytes(peak_bytes));
  // The first step stays on the screen, to compare with.
  line_open_ = on_terminal_ && record.step != 1;
  show((on_terminal_ ? "\r\033[K" : "") + text + (line_open_ ? "" : "\n"));
  shown_at_ = Clock::now();
  steps_ = samples_ = 0;
  loss_sum_ = ms_ = 0;
}

void Reporter::validation(std::int64_t step, const training::Scores& scores, bool best) {
  log(fmt::format(R"({{"step":{},"val_loss":{}{}}})", step, logged_loss(scores),
                  logged_metrics(scores)));
  say(fmt::format("after step {}: {}{}", step, shown_scores(scores, ", "),
                  best ? " (the best so far)" : ""));
}

void Reporter::finish(const training::Scores& scores, const std::vector<std::int64_t>& peak_bytes,
                      const std::optional<dist::WeightsHash>& hash) {
  std::string peaks;
  for (const std::int64_t bytes : peak_bytes)
    peaks += (peaks.empty() ? "" : ",") + std::to_string(bytes);
  log(fmt::format(R"({{"val_loss":{},"peak_bytes":[{}]{}{}}})", logged_loss(scores), peaks,
                  logged_metrics(scores), hash ? logged_hashes(*hash) : ""));
  say(shown_scores(scores, "\n"));
  say(fmt::format("peak tensor memory {:.1f} MB per rank",
                  megabytes(std::ranges::max(peak_bytes))));
  if (hash) say("weights hash " + hash->whole);
}

void Reporter::say(const std::string& text) {
  end_line();
  show(text + '\n');
}

void Reporter::warn(const std::string& text) {
  end_line();
  show("warning: " + text + '\n', stderr);
}

void Reporter::log(const std::string& line) {
  if (!log_.is_open()) return;
  log_ << line << '\n' << std::flush;
  if (log_.good()) return;
  const int reason = errno;
  const std::string failure = fmt::format("cannot write {}: {}", log_path_, std::strerror(reason));
  log_.close();
  warn(failure + "; the run goes on without its log");
  fail_at_end(failure);
}

void Reporter::end_line() {
  if (std::exchange(line_open_, false)) show("\n");
}

}  // namespace shardgrad::detail
