#pragma once

#include <chrono>
#include <memory>
#include <mutex>

#include "shardgrad/distributed/groups/agreement.h"
#include "shardgrad/distributed/groups/algorithms.h"
#include "shardgrad/distributed/groups/launch_order.h"

namespace shardgrad::detail {

class NcclQueue;

/// What all of a rank's groups share to use NCCL.
struct RankLaunches {
  explicit RankLaunches(bool ranks_are_threads) : order(ranks_are_threads) {}

  LaunchOrder order;
  std::once_flag started;
  std::shared_ptr<NcclQueue> queue;
};

/// The caller's end of a collective that NCCL carries. The host never waits for the card. If the
/// ticket is dropped, the tensors live until the card has finished, and no computation waits.
class GpuTicket {
 public:
  GpuTicket() = default;
  GpuTicket(const GpuTicket&) = delete;
  GpuTicket& operator=(const GpuTicket&) = delete;
  virtual ~GpuTicket() = default;

  virtual Device device() const = 0;
  /// Whether the collective has finished or failed. Ask only after the group's thread has run it.
  virtual bool finished() const = 0;
  /// Calls `LaunchOrder::hurry` for this collective.
  virtual bool hurry(const Event& agreed) = 0;
  /// Makes later computation wait for the collective, and lets go of the tensors.
  virtual void join() = 0;
};

/// A group's collectives on one card.
class GpuLane {
 public:
  struct Settings {
    Device device;
    int rank;
    int size;
    /// If false, the data goes through the host, which also works for ranks that share a card.
    bool nccl;
    std::chrono::duration<double> timeout;
  };
  struct Issued {
    /// The group's thread waits for this, has the ranks agree, and then calls `run`.
    Event after;
    std::function<void()> run;
    /// Null if the data goes through the host.
    std::unique_ptr<GpuTicket> ticket;
  };
  static std::unique_ptr<GpuLane> open(const Settings& settings, HostAlgorithms& host,
                                       Agreement& agreement, std::shared_ptr<RankLaunches> shared);

  GpuLane() = default;
  GpuLane(const GpuLane&) = delete;
  GpuLane& operator=(const GpuLane&) = delete;
  virtual ~GpuLane() = default;

  virtual Device device() const = 0;
  /// On the rank's thread: the collective will see all that has been computed so far.
  virtual Issued issue(const Job& job, const std::vector<Array>& arrays) = 0;
  /// Before the rank leaves: waits until the card has finished its collectives, of any group.
  virtual void drain() = 0;
  /// On the group's thread, once all ranks are leaving.
  virtual void close() = 0;
};

}  // namespace shardgrad::detail
