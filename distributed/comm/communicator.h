#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <string_view>
#include <vector>

#include "shardgrad/autograd/placement.h"
#include "shardgrad/core/stream.h"
#include "shardgrad/distributed/comm/gpu_lane.h"

namespace shardgrad::detail {

struct Submitted {
  Event done;
  std::vector<Array> arrays;  // so that the waiting thread frees them, at a predictable moment
  std::unique_ptr<GpuTicket> ticket;  // after the arrays, so that it joins before they are freed
};

struct GroupSettings {
  std::chrono::duration<double> timeout;
  bool nccl;  // for tensors on a GPU
  int local_rank;
  int local_size;
};

/// What stands behind a ProcessGroup: it runs collectives in order on a stream, and checks, times
/// and counts them in one way for every back end.
class Communicator final : public ShardGroup {
 public:
  Communicator(std::unique_ptr<Transport> transport, const GroupSettings& settings);
  static const std::shared_ptr<Communicator>& of(const dist::ProcessGroup& group) {
    return group.communicator_;
  }

  int rank() const { return transport_->rank(); }
  int size() const { return transport_->size(); }
  const GroupSettings& settings() const { return settings_; }
  const char* backend(Device device) const {
    return device.type == DeviceType::cuda && settings_.nccl ? "nccl" : transport_->name();
  }
  dist::CommStats stats() const;

  dist::Work all_reduce(const Array& data, dist::ReduceOp op, std::string_view label);
  dist::Work all_gather(const Array& whole, const Array& own, std::string_view label);
  dist::Work reduce_scatter(const Array& own, const Array& whole, dist::ReduceOp op,
                            std::string_view label);
  dist::Work broadcast(const Array& data, int source, std::string_view label);
  dist::Work barrier(std::string_view label);
  /// The last collective. A rank that still expects another learns at once who left.
  void leave();

  void sum_over_ranks(const Array& array) override;

 private:
  dist::Work submit(Signature signature, const Array& input = {}, const Array& output = {});
  GpuLane& lane_for(Device device);
  void agree();
  void exchange_data(Exchange& exchange);
  Clock::time_point deadline() const;

  std::unique_ptr<Transport> transport_;
  GroupSettings settings_;
  dist::CommStats stats_;
  std::int64_t submitted_ = 0;
  std::atomic<std::int64_t> bytes_sent_ = 0;

  // Used on the stream only.
  Signature running_;
  HostAlgorithms algorithms_;

  std::unique_ptr<GpuLane> lane_;  // made for the first tensor on a GPU

  Stream stream_;  // last, so that it stops first
};

}  // namespace shardgrad::detail
