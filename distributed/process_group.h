#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "shardgrad/autograd/tensor.h"

namespace shardgrad {
namespace detail {
class Communicator;
struct Submitted;
}  // namespace detail

namespace dist {

enum class ReduceOp : std::uint8_t { sum, avg, min, max };

/// What this rank has asked of a group so far.
struct CommStats {
  std::int64_t all_reduces = 0;
  std::int64_t all_gathers = 0;
  std::int64_t reduce_scatters = 0;
  std::int64_t broadcasts = 0;
  std::int64_t barriers = 0;
  /// Tensor data sent to other ranks by the collectives that have finished.
  std::int64_t bytes_sent = 0;
};

/// A collective under way. Its tensors stay alive, and must be left alone, until `wait` returns.
class [[nodiscard]] Work {
 public:
  Work() = default;
  explicit Work(std::shared_ptr<detail::Submitted> submitted) : submitted_(std::move(submitted)) {}

  bool is_completed() const;
  /// Throws if this or an earlier collective of the group failed. On a GPU it is the card's later
  /// work that waits, and the host only until every rank has queued the collective.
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
  /// What carries tensors of this device: "threads", "mpi" or "nccl".
  std::string backend(Device device = cpu) const;
  CommStats stats() const;

  Work all_reduce_async(const Tensor& tensor, ReduceOp op = ReduceOp::sum,
                        std::string_view label = {}) const;
  /// `output` gets every rank's `input`, in rank order.
  Work all_gather_async(const Tensor& output, const Tensor& input,
                        std::string_view label = {}) const;
  /// `output` gets the reduction of this rank's equal part of every `input`.
  Work reduce_scatter_async(const Tensor& output, const Tensor& input, ReduceOp op = ReduceOp::sum,
                            std::string_view label = {}) const;
  Work broadcast_async(const Tensor& tensor, int source, std::string_view label = {}) const;
  Work barrier_async(std::string_view label = {}) const;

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
  void broadcast(const Tensor& tensor, int source) const { broadcast_async(tensor, source).wait(); }
  void barrier() const { barrier_async().wait(); }

 private:
  friend detail::Communicator;
  std::shared_ptr<detail::Communicator> communicator_;
};

}  // namespace dist
}  // namespace shardgrad
