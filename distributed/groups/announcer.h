#pragma once

#include <array>
#include <future>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "shardgrad/distributed/groups/signature.h"
#include "shardgrad/distributed/transport/transport.h"

namespace shardgrad::detail {

/// The message with which ranks agree on a collective.
struct Note {
  Signature signature;
  /// Not 0 if the sender has heard of a rank that is doing something else, or is gone.
  std::int32_t differs = 0;
  /// Not 0 if the sender has heard of a rank that announced the previous collective.
  std::int32_t announced = 0;

  Bytes bytes() { return std::as_writable_bytes(std::span(this, 1)); }
};

/// The timeout of a wait that must not time out.
inline constexpr std::chrono::years for_ever(100);

/// Tells all ranks of a group which collective this rank is in, once it has waited there for long.
/// A rank that waits for an absent one cannot answer questions, so without this the first rank to
/// time out could not tell who is absent and who is only waiting.
///
/// The messages wait until the peers receive them. If the slow collective succeeds, the peers do
/// that only during the next collective, so odd and even collectives have a channel each.
class Announcer {
 public:
  static constexpr int channels = 2;

  Announcer(Transport& transport, std::vector<int> peers, int first_channel,
            Clock::duration patience)
      : transport_(transport),
        peers_(std::move(peers)),
        first_channel_(first_channel),
        patience_(patience) {}

  Clock::duration patience() const { return patience_; }
  int channel(std::int64_t number) const { return first_channel_ + static_cast<int>(number % 2); }

  /// Announces the collective when the patience is over, unless `end` comes first.
  void begin(const Signature& signature);
  void end();
  /// Announces the collective at once, unless it has been announced already.
  void announce(const Signature& signature);
  bool has_announced(std::int64_t number);
  /// Waits until the peers have taken the announcement. False if they did not in time.
  bool finish(std::int64_t number, Clock::time_point deadline);

 private:
  void send(const Signature& signature);
  void patrol(const std::stop_token& stop);

  Transport& transport_;
  std::vector<int> peers_;
  int first_channel_;
  Clock::duration patience_;

  std::mutex mutex_;
  std::optional<Signature> awaited_;
  Clock::time_point due_;
  std::array<std::future<void>, channels> sending_;
  std::jthread patrol_;  // last, so that it stops first
};

}  // namespace shardgrad::detail
