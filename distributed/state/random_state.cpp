#include "shardgrad/distributed/state/random_state.h"

#include "shardgrad/autograd/ops/creation.h"
#include "shardgrad/core/check.h"
#include "shardgrad/core/random.h"

namespace shardgrad::detail {

StateDict random_state(int rank) {
  const auto [seed, draws, parameters] = Generator::current().counters;
  const std::array counters{seed, draws, parameters};
  StateDict state{{std::to_string(rank),
                   from_data(std::vector<std::int64_t>(counters.begin(), counters.end()))}};
  std::vector<std::int64_t> loops;
  for (const auto& [key, passes] : LoopHistory::current().passes)
    loops.insert(loops.end(), {static_cast<std::int64_t>(key), passes});
  if (!loops.empty()) state[fmt::format("loops.{}", rank)] = from_data(loops, {-1, 2});
  return state;
}

void load_random_counters(const StateDict& state, int rank) {
  const auto saved = state.find(state.contains(std::to_string(rank)) ? std::to_string(rank) : "0");
  check(saved != state.end() && saved->second.shape() == Shape{3}, "it has no random state");
  const std::vector<std::int64_t> counters = saved->second.to_vector<std::int64_t>();
  const auto counter = [&](int i) { return static_cast<std::uint64_t>(counters[i]); };
  Generator::current().counters = {counter(0), counter(1), counter(2)};
}

LoopCounts read_loops(const StateDict& state, int rank, int ranks) {
  LoopCounts counts;
  for (int saver = rank; state.contains(std::to_string(saver)); saver += ranks) {
    const auto saved = state.find(fmt::format("loops.{}", saver));
    if (saved == state.end()) continue;
    check(saved->second.dim() == 2 && saved->second.size(1) == 2, "its random state is misshapen");
    const std::vector<std::int64_t> loops = saved->second.to_vector<std::int64_t>();
    for (std::size_t i = 0; i < loops.size(); i += 2)
      merge_loops(counts, {{static_cast<std::uint64_t>(loops[i]), loops[i + 1]}});
  }
  return counts;
}

void merge_loops(LoopCounts& all, const LoopCounts& some) {
  for (const auto& [key, passes] : some) all[key] = std::max(all[key], passes);
}

}  // namespace shardgrad::detail
