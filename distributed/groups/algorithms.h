#pragma once

#include <functional>
#include <vector>

#include "shardgrad/distributed/groups/job.h"

namespace shardgrad::detail {

/// Collectives on host memory, built from rounds of messages between pairs of ranks.
///
/// In a reduction, each rank owns one part of the tensor, receives that part straight from every
/// other rank, and adds the terms in rank order. A rank sends no more than it would in a ring.
///
/// For a small tensor, the number of messages costs more than their size. So every rank gathers all
/// the ranks' values in log2(N) rounds, and reduces them itself, also in rank order.
class HostAlgorithms {
 public:
  /// `run` carries out an exchange or throws.
  HostAlgorithms(int rank, int size, std::function<void(Exchange&)> run)
      : rank_(rank), size_(size), run_(std::move(run)) {}

  /// Carries out the job's collective, on which the ranks have already agreed.
  void run(const Job& job);
  void broadcast(Bytes data, int source);

 private:
  void all_reduce(Bytes data, DType dtype, dist::ReduceOp op);
  void ring_all_reduce(Bytes data, DType dtype, dist::ReduceOp op);
  void all_gather(Bytes whole, Bytes own);
  /// An all-to-all, or a gather of unequal lengths: the job's routes say which bytes go where.
  void follow_routes(const Job& job);
  void reduce_scatter(Bytes own, Bytes whole, DType dtype, dist::ReduceOp op);
  bool is_small(Bytes own) const;
  /// Every rank's `own`, in rank order. The result is valid until the next collective.
  std::vector<Bytes> gather_small(Bytes own);
  /// A rank's part of `whole`, in whole elements of `element` bytes. The last parts may be shorter
  /// or empty.
  Bytes part(Bytes whole, int rank, std::size_t element) const;
  /// Sends this rank's part of `whole` to every other rank, and receives theirs in their places.
  void share_parts(Bytes whole, std::size_t element);
  /// The rank `steps` further round the ring.
  int neighbour(int steps) const { return ((rank_ + steps) % size_ + size_) % size_; }

  int rank_;
  int size_;
  std::function<void(Exchange&)> run_;
  std::vector<std::byte> landing_;  // where other ranks' values arrive, before they are used
};

}  // namespace shardgrad::detail
