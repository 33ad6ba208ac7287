#include "training/reporter.h"

#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <nlohmann/json.hpp>

#include "training/require.h"

namespace samples {
namespace {

using Json = nlohmann::ordered_json;
using namespace std::chrono_literals;

std::string clock_time(double seconds) {
  const auto whole = static_cast<std::int64_t>(seconds);
  return fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}

double megabytes(std::int64_t bytes) { return static_cast<double>(bytes) / 1e6; }

}  // namespace

Reporter::Reporter(std::int64_t total_steps, std::string unit, std::string log_path, bool relayed)
    : total_steps_(total_steps),
      unit_(std::move(unit)),
      log_path_(std::move(log_path)),
      on_terminal_(!relayed && isatty(STDOUT_FILENO) == 1) {}

void Reporter::open_log(std::int64_t steps_done) {
  if (log_path_.empty()) return;
  std::error_code ignored;
  const bool continues = steps_done > 0 && std::filesystem::is_regular_file(log_path_, ignored);
  if (continues) {
    std::ifstream earlier(log_path_);
    std::uintmax_t kept = 0;
    for (std::string line; std::getline(earlier, line) && !earlier.eof(); kept += line.size() + 1) {
      const Json record = Json::parse(line, nullptr, false);
      if (!record.contains("step") || record["step"] > steps_done) break;
    }
    std::filesystem::resize_file(log_path_, kept, ignored);
  }
  log_.open(log_path_, continues ? std::ios::app : std::ios::trunc);
  require(log_.good(), "cannot write {}: {}", log_path_, std::strerror(errno));
}

void Reporter::step(const StepRecord& record) {
  Json line{{"step", record.step},
            {"loss", record.loss},
            {"grad_norm", record.grad_norm},
            {"lr", record.lr},
            {"ms", record.ms}};
  if (record.skipped) line["skipped"] = true;
  log(line.dump());

  ++steps_;
  items_ += record.items;
  loss_sum_ += record.loss;
  ms_ += record.ms;
  const bool due = Clock::now() - shown_at_ > (on_terminal_ ? 250ms : 3s);
  if (!due && record.step != 1 && record.step != total_steps_) return;

  const auto steps = static_cast<double>(steps_);
  const std::string text =
      fmt::format("step {}/{}  loss {:.4f}  {:.0f} {}/s  ETA {}  memory {:.0f} MB", record.step,
                  total_steps_, loss_sum_ / steps, 1e3 * static_cast<double>(items_) / ms_, unit_,
                  clock_time(static_cast<double>(total_steps_ - record.step) * ms_ / steps / 1e3),
                  megabytes(record.peak_bytes));
  // The first step stays on the screen, to compare with.
  line_open_ = on_terminal_ && record.step != 1;
  fmt::print("{}{}{}", on_terminal_ ? "\r\033[K" : "", text, line_open_ ? "" : "\n");
  std::fflush(stdout);
  shown_at_ = Clock::now();
  steps_ = items_ = 0;
  loss_sum_ = ms_ = 0;
}

void Reporter::say(const std::string& text) {
  end_line();
  fmt::print("{}\n", text);
  std::fflush(stdout);
}

void Reporter::finish(const Scores& scores, const std::vector<std::int64_t>& peak_bytes) {
  Json line{{"val_loss", scores.loss ? Json(*scores.loss) : Json()}, {"peak_bytes", peak_bytes}};
  if (scores.accuracy) line["test_accuracy"] = *scores.accuracy;
  log(line.dump());
  say(scores.loss ? fmt::format("validation loss {:.4f}", *scores.loss) : "no validation samples");
  if (scores.accuracy) say(fmt::format("held-out accuracy {:.2f}%", 100 * *scores.accuracy));
  say(fmt::format("peak tensor memory {:.1f} MB per rank",
                  megabytes(std::ranges::max(peak_bytes))));
}

void Reporter::log(const std::string& line) {
  if (!log_.is_open()) return;
  log_ << line << '\n' << std::flush;
  require(log_.good(), "cannot write {}: {}", log_path_, std::strerror(errno));
}

void Reporter::end_line() {
  if (std::exchange(line_open_, false)) std::putchar('\n');
}

}  // namespace samples
