#include "shardgrad/distributed/launching/cards.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "shardgrad/core/check.h"
#include "shardgrad/core/cuda/gpu.h"
#include "shardgrad/core/cuda/identity.h"

namespace shardgrad::detail {
namespace {

struct VisibleCards {
  int count = 0;
  std::array<CardIdentity, 64> identities{};
};

VisibleCards visible_cards() {
  VisibleCards cards;
  if constexpr (built_with_cuda) {
    cards.count = std::min<int>(Gpu::count(), cards.identities.size());
    for (int i = 0; i < cards.count; ++i) cards.identities[i] = identity_of_card(i);
  }
  return cards;
}

/// Each rank takes the first free card that it sees, and those who see the fewest choose first.
std::vector<CardChoice> deal_cards(const std::vector<VisibleCards>& visible) {
  std::vector<int> order(visible.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int rank) { return std::pair(visible[rank].count, rank); });
  std::vector<CardChoice> choices(visible.size());
  std::set<CardIdentity> seen;
  std::set<CardIdentity> taken;
  for (const int rank : order) {
    for (int i = 0; i < visible[rank].count; ++i) {
      const CardIdentity& card = visible[rank].identities[i];
      seen.insert(card);
      if (choices[rank].own < 0 && taken.insert(card).second) choices[rank].own = i;
    }
  }
  for (CardChoice& choice : choices)
    choice = {taken.size() == visible.size() ? choice.own : -1, static_cast<int>(seen.size())};
  return choices;
}

}  // namespace

std::optional<CardChoice>& CardChoice::current() {
  static std::optional<CardChoice> choice;
  return choice;
}

CardChoice choose_cards(Transport& transport, double timeout_seconds) {
  const bool first = transport.rank() == 0;
  // Rank 0 has an element for every rank, and the others have only their own.
  const auto pass = [&](auto& values, bool to_first) {
    Exchange exchange;
    std::vector<Message>& messages = first == to_first ? exchange.receives : exchange.sends;
    for (int peer = first ? 1 : 0; peer < std::ssize(values); ++peer)
      messages.push_back({peer, std::as_writable_bytes(std::span(&values[peer], 1))});
    // CUDA's driver can take longer to start than a short timeout allows.
    const std::chrono::duration<double> patience(std::clamp(timeout_seconds, 60.0, 1e9));
    std::vector<int> absent;
    try {
      absent = transport.run(exchange,
                             Clock::now() + std::chrono::duration_cast<Clock::duration>(patience));
    } catch (const LostPeers& lost) {
      absent = lost.ranks;
    }
    if (!absent.empty())
      throw PeerFailure(name_ranks(absent) + " did not answer at the job's start");
  };
  std::vector<VisibleCards> visible(first ? transport.size() : 1, visible_cards());
  pass(visible, true);
  std::vector<CardChoice> choices = deal_cards(visible);
  pass(choices, false);
  return choices[0];
}

}  // namespace shardgrad::detail
