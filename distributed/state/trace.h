#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>

#include "shardgrad/core/trace.h"
#include "shardgrad/distributed/groups/process_group.h"

namespace shardgrad::dist {

/// What a `Trace` records, and how much.
struct TraceOptions {
  /// What the report calls this run.
  std::string title;
  /// The device whose memory is recorded. Work on a GPU is timed on the card, and marked for NVTX.
  Device device = cpu;
  /// The most spans that a rank records. After that many, only steps and their losses are recorded.
  std::int64_t max_spans = 100'000;
};

/// Records the calling rank's ops, modules, backward nodes, hooks, collectives and memory, from its
/// construction until `save`. Both are collectives.
class Trace {
 public:
  explicit Trace(const ProcessGroup& group, const TraceOptions& options = {});
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;
  ~Trace();

  /// Ends a step, which covers everything since the last call. Of a long run, only evenly spaced
  /// steps are kept.
  void end_step(std::int64_t step, double loss);
  /// Rank 0 writes one Chrome trace of all ranks, which Perfetto and `shardgrad report` open.
  void save(const std::filesystem::path& path);

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace shardgrad::dist
