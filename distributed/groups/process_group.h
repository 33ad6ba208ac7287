#pragma once

#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "shardgrad/autograd/tensor.h"

namespace shardgrad {
namespace detail {
class Communicator;
struct Submitted;
}  // namespace detail

namespace dist {

/// `avg` of integers rounds towards 0. For bools `sum` and `max` mean any, and the others all.
enum class ReduceOp : std::uint8_t { sum, avg, min, max };

enum class AllReduceAlgorithm : std::uint8_t {
  automatic,
  /// Neighbours pass chunks round a ring. Partial sums are rounded to the tensor's dtype.
  ring,
};

/// A round of messages takes at least the latency, plus the larger of what a rank sends and
/// receives over the bandwidth.
struct Link {
  double latency_seconds = 0;
  double bytes_per_second = std::numeric_limits<double>::infinity();
};

/// With the ring or a simulated link, tensors on a GPU go through the host.
struct GroupOptions {
  AllReduceAlgorithm all_reduce = AllReduceAlgorithm::automatic;
  std::optional<Link> simulated_link;
};

/// What this rank has asked so far of a group, and of those that were split from it.
struct CommStats {
  std::int64_t all_reduces = 0;
  std::int64_t all_gathers = 0;
  std::int64_t reduce_scatters = 0;
  std::int64_t broadcasts = 0;
  std::int64_t barriers = 0;
  std::int64_t sends = 0;
  std::int64_t receives = 0;
  /// Tensor data sent to other ranks by the collectives that have finished.
  std::int64_t bytes_sent = 0;
  std::int64_t all_to_alls = 0;
};

/// A collective under way. Its tensors stay alive, and must be left alone, until `wait` returns.
class [[nodiscard]] Work {
 public:
  Work() = default;
  explicit Work(std::shared_ptr<detail::Submitted> submitted) : submitted_(std::move(submitted)) {}

  bool is_completed() const;
  /// Throws if this or an earlier collective of the group failed. On a GPU it is the card's later
  /// work that waits, and the host at most until every rank has called the collective. If the host
  /// did not wait, the next read from the card or the next collective throws instead.
  void wait();

 private:
  std::shared_ptr<detail::Submitted> submitted_;
};

/// One rank's end of a group of ranks. Copies are the same group.
///
/// Every rank must call the same collectives in the same order, with equal sizes, dtypes and
/// labels; otherwise all of them throw and say who did what. Tensors must be contiguous, and
/// autograd does not see these calls. Outside NCCL, sums run in rank order and in at least float32,
/// so every rank gets the same bits. The `_async` forms go on while the caller computes.
class ProcessGroup {
 public:
  explicit ProcessGroup(std::shared_ptr<detail::Communicator> communicator)
      : communicator_(std::move(communicator)) {}

  int rank() const;
  int size() const;
  /// Among the ranks on this machine.
  int local_rank() const;
  int local_size() const;
  /// What carries tensors of this device: "threads", "mpi", "gloo" or "nccl".
  std::string backend(Device device = cpu) const;
  CommStats stats() const;

  /// A collective. Ranks that give the same `color` form a group, in the order of their keys and
  /// then of their ranks here. It starts with this group's options, and lasts until the job ends.
  ProcessGroup split(int color, int key = 0) const;
  /// Holds from the next call on. Every rank must choose the same algorithm.
  void configure(const GroupOptions& options) const;

  Work all_reduce_async(const Tensor& tensor, ReduceOp op = ReduceOp::sum,
                        std::string_view label = {}) const;
  /// `output` gets every rank's `input`, in rank order.
  Work all_gather_async(const Tensor& output, const Tensor& input,
                        std::string_view label = {}) const;
  /// `output` gets the reduction of this rank's equal part of every `input`.
  Work reduce_scatter_async(const Tensor& output, const Tensor& input, ReduceOp op = ReduceOp::sum,
                            std::string_view label = {}) const;
  /// `output` gets this rank's equal part of every `input`, in rank order.
  Work all_to_all_async(const Tensor& output, const Tensor& input,
                        std::string_view label = {}) const;
  Work broadcast_async(const Tensor& tensor, int source, std::string_view label = {}) const;
  Work barrier_async(std::string_view label = {}) const;
  /// Messages from one rank to another arrive in order, and do not wait for collectives or for
  /// other pairs. A send finishes only once its receive has begun.
  Work send_async(const Tensor& tensor, int destination, std::string_view label = {}) const;
  Work recv_async(const Tensor& tensor, int source, std::string_view label = {}) const;

  void all_reduce(const Tensor& tensor, ReduceOp op = ReduceOp::sum) const {
    all_reduce_async(tensor, op).wait();
  }
  void all_gather(const Tensor& output, const Tensor& input) const {
    all_gather_async(output, input).wait();
  }
  void reduce_scatter(const Tensor& output, const Tensor& input,
                      ReduceOp op = ReduceOp::sum) const {
    reduce_scatter_async(output, input, op).wait();
  }
  void all_to_all(const Tensor& output, const Tensor& input) const {
    all_to_all_async(output, input).wait();
  }
  void broadcast(const Tensor& tensor, int source) const { broadcast_async(tensor, source).wait(); }
  void barrier() const { barrier_async().wait(); }
  void send(const Tensor& tensor, int destination) const { send_async(tensor, destination).wait(); }
  void recv(const Tensor& tensor, int source) const { recv_async(tensor, source).wait(); }

  // For tensors whose dimension 0 differs between the ranks, and may be 0. The ranks first tell
  // each other their lengths. These tensors need not be contiguous.

  /// Every rank's `rows`, joined along dimension 0 in rank order. A scalar counts as one row.
  [[nodiscard]] Tensor all_gather(const Tensor& rows) const;
  /// Sends `parts[r]` to rank r, and returns what each rank sent to this one.
  [[nodiscard]] std::vector<Tensor> all_to_all(const std::vector<Tensor>& parts) const;

 private:
  friend detail::Communicator;
  std::shared_ptr<detail::Communicator> communicator_;
};

}  // namespace dist
}  // namespace shardgrad
