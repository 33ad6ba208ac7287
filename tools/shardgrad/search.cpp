#include "search.h"

#include <fmt/core.h>

#include <cmath>

namespace tools {
namespace {

std::string flags_of(const std::string& strategy, const Setup& setup) {
  std::string flags = fmt::format("--ranks {:.0f} --strategy {}", setup.ranks, strategy);
  if (strategy == "hsdp") flags += fmt::format(" --shard-size {:.0f}", setup.shard_size);
  for (const auto& [flag, count] :
       {std::pair("--tp", setup.tp), {"--cp", setup.cp}, {"--accumulate", setup.accumulate}}) {
    if (count > 1) flags += fmt::format(" {} {:.0f}", flag, count);
  }
  if (setup.sequence_parallel) flags += " --sequence-parallel";
  if (setup.recompute) flags += " --recompute";
  if (setup.selective) flags += " --recompute-policy selective";
  return setup.offload ? flags + " --offload" : flags;
}

std::vector<double> divisors_of(double number) {
  std::vector<double> divisors;
  for (int i = 1; i <= 1024; ++i) {  // the limit of --tp and --cp
    if (std::fmod(number, i) == 0) divisors.push_back(i);
  }
  return divisors;
}

/// Calls `visit` with each combination of accumulation, recomputing, offloading and sequence
/// parallelism, for the setup's `tp` and `cp`. Simpler combinations come first.
void for_each_saving(Setup setup, const auto& visit) {
  const double share = std::ceil(setup.batch * setup.tp * setup.cp / setup.ranks);
  for (setup.accumulate = 1;; setup.accumulate = std::min(2 * setup.accumulate, share)) {
    for (int way = 0; way < (setup.tp > 1 ? 12 : 6); ++way) {
      setup.recompute = way % 3 > 0;
      setup.selective = way % 3 == 1;
      setup.offload = way / 3 % 2 == 1;
      setup.sequence_parallel = way >= 6;
      if (!setup.offload || setup.on_cards) visit(setup);
    }
    if (setup.accumulate >= share) return;
  }
}

}  // namespace

Choice fastest_layout(Setup setup, double memory) {
  // Defaults for a mid-range card and link. The ranking depends mainly on the ratio of the two.
  if (setup.flops == 0) setup.flops = setup.half ? 150e12 : 15e12;
  if (setup.link_speed == 0) setup.link_speed = 25e9;
  // The estimated peak may be off by a tenth, so a layout with that much memory to spare ranks
  // above any layout without it.
  const auto order_of = [&](const Estimate& cost) {
    const double peak = *cost.peak_bytes;
    if (peak > memory) return std::pair(2, peak);
    return std::pair(1.1 * peak > memory ? 1 : 0, *cost.step_seconds);
  };
  std::optional<Choice> best;
  const auto consider = [&](const Setup& candidate) {
    for (const std::string& strategy : strategies_for(candidate)) {
      if (strategy == "dp") continue;
      const Estimate cost = estimate(strategy, candidate);
      auto order = order_of(cost);
      order.second *= 1 + 1e-6;  // so that rounding does not beat a plainer layout
      if (!best || order < order_of(best->cost))
        best = {flags_of(strategy, candidate), cost, *cost.peak_bytes <= memory};
    }
  };
  for (const double tp : divisors_of(setup.ranks)) {
    for (const double cp : divisors_of(setup.ranks / tp)) {
      setup.tp = tp;
      setup.cp = cp;
      if ((tp == 1 || setup.gpt->can_split(tp)) && cp <= setup.context)
        for_each_saving(setup, consider);
    }
  }
  return *best;
}

}  // namespace tools
