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

/// Ranks and their collectives, the parallel strategies, data loading and checkpoints.
namespace dist {

/// How a reduction combines the ranks' values, element by element.
enum class ReduceOp : std::uint8_t {
  sum,  ///< of bools, whether any is true
  avg,  ///< of integers it rounds towards 0; of bools, whether all are true
  min,  ///< of bools, whether all are true
  max   ///< of bools, whether any is true
};

/// How a group carries out `all_reduce`.
enum class AllReduceAlgorithm : std::uint8_t {
  /// Each rank reduces one part and shares the result, or NCCL chooses if it carries the tensor.
  automatic,
  /// Neighbours pass chunks round a ring. Partial sums are rounded to the tensor's dtype.
  ring,
};

/// A simulated network. A round of messages takes at least the latency plus bytes / bandwidth,
/// where the bytes are what a rank sends or what it receives, whichever is more.
struct Link {
  /// Paid once in each round, however many messages it has.
  double latency_seconds = 0;
  /// The bandwidth of each rank, in each direction.
  double bytes_per_second = std::numeric_limits<double>::infinity();
};

/// What `ProcessGroup::configure` sets. With the ring or a simulated link, tensors on a GPU go
/// through the host.
struct GroupOptions {
  AllReduceAlgorithm all_reduce = AllReduceAlgorithm::automatic;  ///< the same on all ranks
  std::optional<Link> simulated_link;  ///< slows this rank's messages to that network's speed
};

/// Counts this rank's calls and traffic in a group, and in the groups that were split from it.
struct CommStats {
  ///@{
  /// The calls of this kind so far, blocking or not.
  std::int64_t all_reduces = 0;
  std::int64_t all_gathers = 0;
  std::int64_t reduce_scatters = 0;
  std::int64_t broadcasts = 0;
  std::int64_t barriers = 0;
  std::int64_t sends = 0;
  std::int64_t receives = 0;
  ///@}
  /// Tensor data sent to other ranks by the collectives that have finished.
  std::int64_t bytes_sent = 0;
  /// The calls of `all_to_all`, and the steps in which ring attention passes a block on.
  std::int64_t all_to_alls = 0;
};

/// A collective under way. Its tensors stay alive, and must be left alone, until `wait` returns.
class [[nodiscard]] Work {
 public:
  Work() = default;
  explicit Work(std::shared_ptr<detail::Submitted> submitted) : submitted_(std::move(submitted)) {}

  /// Whether the collective has finished or failed. It does not wait, and does not replace `wait`.
  bool is_completed() const;
  /// Waits for the collective, and throws if it or an earlier one of the group failed.
  ///
  /// Under NCCL it is the card's later work that waits. The host waits at most until every rank has
  /// called the collective. If the host did not wait, a failure is thrown by the next read from the
  /// card, or by the next collective.
  void wait();

 private:
  std::shared_ptr<detail::Submitted> submitted_;
};

/// One rank's end of a group of ranks. Copies are the same group.
///
/// Every rank must call the same collectives in the same order, with equal sizes, dtypes and
/// labels; otherwise all of them throw and say who did what. Tensors must be contiguous, and
/// autograd does not see these calls. Except under NCCL or the ring, sums run in rank order and in
/// at least float32, so every rank gets the same bits. The `_async` forms go on while the caller
/// computes.
class ProcessGroup {
 public:
  explicit ProcessGroup(std::shared_ptr<detail::Communicator> communicator)
      : communicator_(std::move(communicator)) {}

  /// This rank's number in the group, from 0 to `size() - 1`.
  int rank() const;
  /// The number of ranks in the group.
  int size() const;
  /// This rank's number among the job's ranks on this machine, whichever group is asked.
  int local_rank() const;
  /// The number of the job's ranks on this machine.
  int local_size() const;
  /// What carries tensors of this device: "threads", "mpi", "gloo" or "nccl".
  std::string backend(Device device = cpu) const;
  /// The counts since the group was made. It is not a collective.
  CommStats stats() const;

  /// A collective. Ranks that give the same `color` form a group, in the order of their keys and
  /// then of their ranks here. It starts with this group's options, and lasts until the job ends.
  ProcessGroup split(int color, int key = 0) const;
  /// Sets the options for this rank's later calls. Every rank must choose the same algorithm.
  void configure(const GroupOptions& options) const;

  /// Replaces `tensor`, in place, with the reduction of all ranks' tensors.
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
  /// Overwrites `tensor` on every rank with that of rank `source`.
  Work broadcast_async(const Tensor& tensor, int source, std::string_view label = {}) const;
  /// Finishes once every rank has called it.
  Work barrier_async(std::string_view label = {}) const;
  /// Sends `tensor` to another rank. Messages from one rank to another arrive in order, and do not
  /// wait for collectives or for other pairs. A send finishes only once its receive has begun.
  Work send_async(const Tensor& tensor, int destination, std::string_view label = {}) const;
  /// Overwrites `tensor` with the next message from `source`, whose size, dtype and label must
  /// match.
  Work recv_async(const Tensor& tensor, int source, std::string_view label = {}) const;

  ///@{
  /// Calls the `_async` form without a label, and waits for it.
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
  ///@}

  // For tensors whose dimension 0 differs between the ranks, and may be 0. The ranks first tell
  // each other their lengths. These tensors need not be contiguous.

  /// Every rank's `rows`, joined along dimension 0 in rank order. The ranks may have different
  /// numbers of rows, and a scalar counts as one row.
  [[nodiscard]] Tensor all_gather(const Tensor& rows) const;
  /// Sends `parts[r]` to rank r, and returns what each rank sent to this one.
  [[nodiscard]] std::vector<Tensor> all_to_all(const std::vector<Tensor>& parts) const;

 private:
  friend detail::Communicator;
  std::shared_ptr<detail::Communicator> communicator_;
};

}  // namespace dist
}  // namespace shardgrad
