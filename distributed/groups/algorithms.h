#pragma once

#include <functional>
#include <vector>

#include "shardgrad/distributed/groups/job.h"

namespace shardgrad::detail {

/// Collectives on host memory, as direct exchanges between every pair of ranks. Each element is
/// reduced once, by one rank and in rank order, and a rank sends as little as it would in a ring.
///
/// For small tensors it is the number of messages that costs. So there every rank gathers all the
/// ranks' values in log2(N) rounds, and reduces them itself, in the same order.
class HostAlgorithms {
 public:
  /// `run` carries out an exchange or throws.
  HostAlgorithms(int rank, int size, std::function<void(Exchange&)> run)
      : rank_(rank), size_(size), run_(std::move(run)) {}

  void run(const Job& job);
  void broadcast(Bytes data, int source);

 private:
  void all_reduce(Bytes data, DType dtype, dist::ReduceOp op);
  void ring_all_reduce(Bytes data, DType dtype, dist::ReduceOp op);
  void all_gather(Bytes whole, Bytes own);
  void follow_routes(const Job& job);
  void reduce_scatter(Bytes own, Bytes whole, DType dtype, dist::ReduceOp op);
  bool is_small(Bytes own) const;
  /// Every rank's `own`, in rank order. The result is valid until the next collective.
  std::vector<Bytes> gather_small(Bytes own);
  /// A rank's part of `whole`, in whole elements. The last parts may be shorter or empty.
  Bytes part(Bytes whole, int rank, std::size_t element) const;
  void share_parts(Bytes whole, std::size_t element);
  /// The rank `steps` further round the ring.
  int neighbour(int steps) const { return ((rank_ + steps) % size_ + size_) % size_; }

  int rank_;
  int size_;
  std::function<void(Exchange&)> run_;
  std::vector<std::byte> landing_;
};

}  // namespace shardgrad::detail
