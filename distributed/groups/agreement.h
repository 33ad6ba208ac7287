#pragma once

#include <array>
#include <vector>

#include "shardgrad/distributed/groups/announcer.h"
#include "shardgrad/distributed/groups/job.h"

namespace shardgrad::detail {

/// How the ranks of a group make sure that they are in the same collective, and name the rank that
/// is not. It is used on the group's thread only.
///
/// In round k, each rank sends its signature to the rank 2^k places after it, and says whether it
/// has heard of a difference. After log2(N) rounds, every rank has heard from every other, directly
/// or through others. Only if something is wrong does each rank send to every other, so that the
/// error can say who did what. That is the roll call.
class Agreement {
 public:
  /// The channels that a group takes: one for collectives, one for sends to a higher rank, one for
  /// sends to a lower rank, and the announcer's.
  static constexpr int channels = 3 + Announcer::channels;

  Agreement(Transport& transport, const std::vector<int>& members, int channel,
            std::chrono::duration<double> timeout);

  /// Identifies the group: it is the same on all its ranks, and differs for their other groups.
  std::array<int, 3> key() const { return {channel_, members_[0], members_[1]}; }

  /// Returns when all ranks have come with the same signature, or throws.
  void reach(const Job& job);
  /// After `reach`: runs a round of the collective's data, whose peers are ranks of the group.
  void move_data(Exchange& exchange);
  /// After `reach`: returns the highest of the ranks' values.
  std::int64_t highest(std::int64_t value);

  /// Tells all peers, on every channel where they could wait for this rank, that it has left. It
  /// returns when they have left too. The world comes first in `groups`.
  static void leave(const std::vector<Agreement*>& groups);

 private:
  int size() const { return static_cast<int>(members_.size()); }
  Clock::time_point deadline() const { return Clock::now() + timeout_; }
  double seconds() const { return std::chrono::duration<double>(timeout_).count(); }
  /// Appends to `messages` one for each peer.
  void address(std::vector<Message>& messages, Bytes bytes, int channel) const;
  Exchange round(int distance, Bytes sent, Bytes received) const;

  bool agree_in_rounds(bool announced);
  [[noreturn]] void call_the_roll(const std::vector<int>& late, Clock::time_point deadline);
  void clear_announcements(const Signature& announced);
  std::vector<Note> compare(Exchange exchange, const Signature& own, Clock::time_point deadline);

  std::vector<int> run(Exchange& exchange, Clock::time_point deadline);
  void run_or_throw(Exchange& exchange);
  [[noreturn]] void throw_stalled(const std::vector<int>& ranks) const;

  Transport& transport_;
  std::vector<int> members_;
  std::vector<int> peers_;
  int rank_;
  int channel_;
  Clock::duration timeout_;
  Signature running_;
  std::optional<dist::Link> link_;
  Announcer announcer_;
};

}  // namespace shardgrad::detail
