#pragma once

#include <atomic>
#include <map>
#include <memory>

#include "shardgrad/autograd/placement.h"
#include "shardgrad/core/stream.h"
#include "shardgrad/distributed/groups/algorithms.h"
#include "shardgrad/distributed/groups/gpu_lane.h"
#include "shardgrad/distributed/groups/history.h"

namespace shardgrad::detail {

/// The state behind a `Work`: one collective that has been queued.
struct Submitted {
  Event done;
  std::vector<Array> arrays;  // so that the waiting thread frees them, at a predictable moment
  std::unique_ptr<GpuTicket> ticket;  // with NCCL only; it then holds the arrays
  /// The `done` of the group's latest collective, up to this one, that its `History` did not
  /// foresee. NCCL is not given this collective before the ranks have agreed on that one.
  Event surprise;
};

/// The time that a rank has spent in `Work::wait`.
struct Waiting {
  static Waiting& of_this_rank();

  std::chrono::duration<double> total{};
  /// Makes `wait` synchronise with the GPU. The host normally runs ahead of the card, and its clock
  /// then says nothing about the time spent waiting.
  bool in_step_with_gpu = false;
};

struct JobSettings {
  std::chrono::duration<double> timeout;
  bool nccl;  // for tensors on a GPU
  int local_rank;
  int local_size;
};

/// The implementation of a `ProcessGroup`: it runs collectives in order on a stream, and checks,
/// times and counts them in one way for every back end.
///
/// All of a rank's groups share one transport, each on its own channels. A send to a peer is a
/// broadcast in a group of two, which is made on first use and has its own stream. So a send that
/// waits for its receive holds up no collective, and no send to another peer.
class Communicator final : public ShardGroup {
 public:
  static std::shared_ptr<Communicator> world(std::shared_ptr<Transport> transport,
                                             JobSettings settings);
  static const std::shared_ptr<Communicator>& of(const dist::ProcessGroup& group) {
    return group.communicator_;
  }

  int rank() const override { return rank_; }
  int size() const override { return static_cast<int>(members_.size()); }
  const std::vector<int>& members() const override { return members_; }
  const JobSettings& settings() const { return settings_; }
  const char* backend(Device device) const {
    return device.type == DeviceType::cuda && settings_.nccl ? "nccl" : transport_->name();
  }
  dist::CommStats stats() const;
  void configure(const dist::GroupOptions& options) { options_ = options; }

  dist::Work all_reduce(const Array& data, dist::ReduceOp op, std::string_view label);
  dist::Work all_gather(const Array& whole, const Array& own, std::string_view label);
  /// Every rank's `own`, of any length, as one flat array.
  Array gather_unequal(const Array& own, std::string_view label) override;
  /// Gives rank 0 every rank's `own`, which is bytes on the host. The other ranks get nothing.
  std::vector<Array> gather_to_first(const Array& own, std::string_view label);
  dist::Work all_to_all(const Array& output, const Array& input, std::string_view label);
  std::vector<Array> exchange_unequal(const Array& input, const std::vector<std::int64_t>& counts,
                                      std::string_view label) override;
  dist::Work reduce_scatter(const Array& own, const Array& whole, dist::ReduceOp op,
                            std::string_view label);
  dist::Work broadcast(const Array& data, int source, std::string_view label);
  dist::Work barrier(std::string_view label);
  /// A send if this rank is `from`, and a receive if it is `to`.
  dist::Work transfer(const Array& data, int from, int to, std::string_view label);
  void sum_over_ranks(const Array& array) override;
  void gather_from_ranks(const Array& all, const Array& own) override;
  void sum_parts_over_ranks(const Array& own, const Array& all) override;
  std::function<void()> pass_to_next(const Array& sent, const Array& received,
                                     std::string_view label) override;

  std::shared_ptr<Communicator> split(int color, int key);
  /// A new group of the same ranks, for another thread to use. Its calls are not in this group's
  /// statistics.
  std::shared_ptr<Communicator> twin();
  /// The world's last call: tells the other ranks that this one has finished, and waits for them. A
  /// rank that still expects a collective of this one then throws at once.
  void leave();

 private:
  struct Counters;
  /// The groups that have been split off, which the world keeps alive until it leaves.
  struct Family {
    std::vector<std::shared_ptr<Communicator>> groups;
    int next_channel = 0;
  };

  Communicator(std::shared_ptr<Transport> transport, const JobSettings& settings,
               std::shared_ptr<RankLaunches> launches, std::vector<int> members, int channel,
               std::shared_ptr<Counters> counters);

  void count(std::int64_t dist::CommStats::* calls);
  void count_bytes(const Job& job, std::int64_t bytes);
  dist::Work submit(Signature signature, const Array& input = {}, const Array& output = {},
                    std::vector<Route> routes = {});
  /// Every rank's `lengths`, in rank order.
  std::vector<std::int64_t> share_lengths(const std::vector<std::int64_t>& lengths,
                                          std::string_view label);
  std::shared_ptr<Recording> start_recording(const Signature& signature) const;
  void carry_out(const Job& job, const Event& after, const std::function<void()>& on_gpu);
  GpuLane& lane_for(Device device);
  void exchange_data(Exchange& exchange);

  std::shared_ptr<Transport> transport_;
  JobSettings settings_;
  std::shared_ptr<RankLaunches> launches_;
  std::vector<int> members_;
  int rank_;
  int channel_;
  std::shared_ptr<Counters> counters_;
  dist::GroupOptions options_;
  std::int64_t submitted_ = 0;
  std::optional<History> history_;  // from the first collective that NCCL carries
  Event surprise_;
  std::map<std::pair<int, int>, std::unique_ptr<Communicator>> pairs_;  // by sender and receiver
  std::weak_ptr<Family> family_;
  std::shared_ptr<Family> own_family_;  // in the world only

  // Used on the stream only.
  const Job* running_ = nullptr;
  Agreement agreement_;
  HostAlgorithms algorithms_;
  std::unique_ptr<GpuLane> lane_;  // made for the first tensor on a GPU

  Stream stream_;  // last, so that it stops first
};

}  // namespace shardgrad::detail
