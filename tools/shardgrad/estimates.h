#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "decoder_shape.h"

// The planner's formulas. docs/planning.md gives them with their assumptions.
namespace tools {

struct Setup {
  double parameters;
  std::optional<DecoderShape> gpt;
  double context;
  double ranks;
  double shard_size;                      ///< the ranks that share one copy under hsdp
  std::array<double, 3> bytes_per_param;  ///< for weights, gradients and optimizer state
  bool half;                              ///< products run in 16 bits over wider weights
  double batch;                           ///< samples in a step, over all ranks
  double tokens;                          ///< tokens in a step, over all ranks; 0 if unknown
  double accumulate;
  bool recompute;
  double flops;       ///< per second and rank; 0 if unknown
  double link_speed;  ///< in bytes per second; 0 if unknown
  double link_latency;
  double tp = 1;
  double cp = 1;
  bool sequence_parallel = false;
  bool selective = false;  ///< `recompute` uses the selective policy
  bool offload = false;
  bool on_cards = false;     ///< GPUs take larger chunks of the logits than a CPU
  double host_speed = 20e9;  ///< bytes per second of the host's memory
};

/// The costs of the busiest rank.
struct Estimate {
  double state_bytes;
  double sent_bytes;  ///< in a step
  double rounds;      ///< of messages in a step, one after another
  std::optional<double> peak_bytes;
  std::optional<double> step_seconds;
};

/// The strategies that the setup's ranks can run.
std::vector<std::string> strategies_for(const Setup& setup);
Estimate estimate(const std::string& strategy, const Setup& setup);

}  // namespace tools
