#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "shardgrad/distributed/groups/process_group.h"

namespace shardgrad::training {

/// Where and in which precision a model trains. None of it changes the result, apart from rounding.
/// Each field is the flag of the same name; an empty text or a 0 leaves the choice to the library.
struct Layout {
  /// single, dp, ddp, zero1, zero2, fsdp or hsdp. By default single on one rank, and else ddp.
  std::string strategy;
  /// Ranks that `run` starts as threads, or the replicas of dp. A launcher overrides it.
  std::int64_t ranks = 0;
  /// With hsdp, the ranks that share one copy of the model.
  std::int64_t shard_size = 0;
  /// Ranks that split each layer. The ranks left over by `tp`, `pp` and `cp` are data parallel.
  std::int64_t tp = 1;
  /// Pipeline stages.
  std::int64_t pp = 1;
  /// Microbatches in each rank's share of a batch.
  std::int64_t accumulate = 1;
  /// The pipeline's schedule: 1f1b or gpipe.
  std::string schedule = "1f1b";
  /// The precision of matrix products: fp32, bf16 or fp16. The master weights stay in fp32.
  std::string precision = "fp32";
  /// Lets fp32 products on a GPU round their operands to TF32.
  bool tf32 = false;
  /// cpu or cuda. By default cuda if every rank has a card of its own.
  std::string device;
  /// threads, mpi, gloo, nccl, mpi+nccl or gloo+nccl.
  std::string backend;
  /// Compute threads per rank.
  std::int64_t threads = 0;
  /// The size of ddp's buckets, in MiB.
  double bucket_mb = 25;
  /// The bandwidth of a simulated network, in bytes per second.
  double link_speed = 0;
  /// The latency of a simulated network, in seconds.
  double link_latency = 0;
  /// Seconds that a collective waits for a rank.
  double timeout = 600;
  /// What decides the model's size, for the message if it cannot fit. `CommandLine` fills it with
  /// the whole-number flags that were given.
  std::string sizes;
  /// The same bits under any strategy, number of ranks, stages and threads; see docs/exact.md.
  bool exact = false;
  /// With `exact`, the consecutive samples of the global batch that are computed together.
  std::int64_t microbatch = 0;
  /// Ranks that split each sequence, as a further factor beside `tp` and `pp`.
  std::int64_t cp = 1;
  /// With `tp`, its ranks also split the positions between the layers that they split.
  bool sequence_parallel = false;
  /// The optimizer keeps its state on the host, and updates there. A `Trainer` sees to that.
  bool offload = false;

  /// Runs `body` on every rank, prints its error if it throws, and returns a status for `main`.
  int run(const std::function<void(dist::ProcessGroup&)>& body) const;

  /// The dtype of matrix products.
  DType dtype() const;
  /// This rank's devices. There are several only under dp.
  std::vector<Device> devices_for(const dist::ProcessGroup& world) const;
  /// The first of `devices_for`, on which the model lives.
  Device device_for(const dist::ProcessGroup& world) const { return devices_for(world)[0]; }
  /// `strategy`, or its default. Throws if the layout does not fit these ranks.
  std::string strategy_for(const dist::ProcessGroup& world) const;
  /// One line for a person to read: the strategy, the ranks, the hardware and the precision.
  std::string describe(const dist::ProcessGroup& world) const;
};

}  // namespace shardgrad::training
