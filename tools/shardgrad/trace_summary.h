#pragma once

#include <array>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

// What the report shows of a trace. Times are in microseconds.
namespace tools {

inline constexpr std::array memory_kinds{"weights", "gradients", "optimizer", "activations",
                                         "gathered"};

struct Bar {
  double start;  ///< from the start of the step
  double end;
  std::string kind;  ///< forward, backward, optimizer, waiting, or a collective's name
  std::string detail;
};

struct MemorySample {
  double time;
  std::array<double, memory_kinds.size()> bytes;

  double total() const;
};

struct RankSummary {
  std::int64_t rank;
  // In the step that is drawn.
  std::vector<Bar> compute;
  std::vector<Bar> communication;
  std::vector<MemorySample> memory;
  // Means over the steps.
  double bytes_sent = 0;
  double communicating = 0;
  double exposed = 0;     ///< the part of `communicating` in which computation waited
  double holding_up = 0;  ///< how long the others waited for this rank alone

  double peak_bytes() const;
};

struct TraceSummary {
  static TraceSummary read(const std::filesystem::path& path);

  /// The rank that holds the others up, if one stands out.
  std::optional<std::int64_t> straggler() const;

  std::string title;
  std::int64_t drawn_step = 0;
  double drawn_length = 0;
  double mean_step = 0;
  bool has_replicas = false;  ///< DataParallel ran; its copying is not counted as communication
  std::vector<RankSummary> ranks;
  std::vector<std::pair<double, double>> losses;  ///< by step
  std::vector<std::pair<double, std::string>>
      op_costs;  ///< each op's time per step and rank, costliest first
};

}  // namespace tools
