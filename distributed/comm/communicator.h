#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "shardgrad/autograd/placement.h"
#include "shardgrad/core/stream.h"
#include "shardgrad/distributed/comm/algorithms.h"
#include "shardgrad/distributed/comm/signature.h"

namespace shardgrad::detail {

struct Submitted {
  Event done;
  std::vector<Array> arrays;  // so that the waiting thread frees them, at a predictable moment
};

/// What stands behind a ProcessGroup: it runs collectives in order on a stream, and checks, times
/// and counts them in one way for every back end.
class Communicator final : public ShardGroup {
 public:
  Communicator(std::unique_ptr<Transport> transport, std::chrono::duration<double> timeout);
  static const std::shared_ptr<Communicator>& of(const dist::ProcessGroup& group) {
    return group.communicator_;
  }

  int rank() const { return transport_->rank(); }
  int size() const { return transport_->size(); }
  const char* backend() const { return transport_->name(); }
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
  dist::Work submit(Signature signature, std::vector<Array> arrays,
                    std::function<void()> move_data);
  void agree();
  void exchange_data(Exchange& exchange);
  Clock::time_point deadline() const;

  std::unique_ptr<Transport> transport_;
  std::chrono::duration<double> timeout_;
  dist::CommStats stats_;
  std::int64_t submitted_ = 0;
  std::atomic<std::int64_t> bytes_sent_ = 0;

  // Used on the stream only.
  Signature running_;
  HostAlgorithms algorithms_;

  Stream stream_;  // last, so that it stops first
};

}  // namespace shardgrad::detail
