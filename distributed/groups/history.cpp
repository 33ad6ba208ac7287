#include "shardgrad/distributed/groups/history.h"

#include <algorithm>

namespace shardgrad::detail {

bool History::add(Signature signature) {
  constexpr std::size_t most_kept = 8192;
  signature.number = 0;
  const bool foreseen = expected_ < past_.size() && past_[expected_] == signature;
  ++expected_;
  past_.push_back(signature);
  const bool full = past_.size() == most_kept;
  if (full) past_.erase(past_.begin(), past_.begin() + most_kept / 2);
  if (full || !foreseen) find_repetition();
  return foreseen;
}

/// Finds the longest stretch at the end that has occurred before, and expects what followed it
/// the first time. This is the Z algorithm, run backwards.
void History::find_repetition() {
  const std::size_t count = past_.size();
  const auto from_end = past_.rbegin();
  std::vector<std::size_t> lengths(count);  // of the match, by how far back it lies
  std::size_t best = 0;
  std::size_t furthest = 0;  // the match that reaches furthest back
  for (std::size_t back = 1; back < count; ++back) {
    const std::size_t reach = furthest + lengths[furthest];
    std::size_t& length = lengths[back];
    if (back < reach) length = std::min(reach - back, lengths[back - furthest]);
    while (back + length < count && from_end[length] == from_end[back + length]) ++length;
    if (back + length > reach) furthest = back;
    if (length > 0 && length >= lengths[best]) best = back;
  }
  expected_ = count - best;
}

}  // namespace shardgrad::detail
