#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "shardgrad/distributed/groups/process_group.h"

namespace shardgrad {
namespace dist {

/// What carries tensors between the ranks. `threads`, `mpi` and `gloo` send tensors on a GPU
/// through the host, and the others leave those to NCCL.
enum class Backend : std::uint8_t {
  detect,    ///< chosen from the launcher, as `RunOptions::backend` describes
  threads,   ///< ranks are threads of this process, and read each other's memory
  mpi,       ///< processes that MPI connects
  gloo,      ///< processes that Gloo connects over TCP
  nccl,      ///< as `detect`, but it throws if there is no CUDA device
  mpi_nccl,  ///< MPI for tensors on the host
  gloo_nccl  ///< Gloo for tensors on the host
};

/// The names of the back ends that this build has.
std::vector<std::string> available_backends();

/// How `run` and `spawn` start and connect the ranks.
struct RunOptions {
  /// Ranks to start as threads; by default SHARDGRAD_RANKS, or 1. A launcher overrides it.
  int ranks = 0;
  /// Detection picks MPI under mpirun and under an srun that can start it, Gloo under other
  /// launchers, and otherwise threads, with NCCL for tensors on a GPU. Asking for threads, mpi or
  /// gloo sends those through the host, so ranks can share a card.
  Backend backend = Backend::detect;
  /// Compute threads per rank; by default OMP_NUM_THREADS, or a fair share of the cores.
  int threads = 0;
  /// How long a collective waits for a rank before it throws.
  double timeout_seconds = 600;
};

/// Runs `body` once per rank. An exception on one rank ends them all, and is thrown here; in a job
/// of several processes, where that cannot be done, it is printed and the process exits.
void spawn(const std::function<void(ProcessGroup&)>& body, const RunOptions& options = {});

/// This rank's card, if every rank of the job has one of its own. That is not always the one with
/// its local rank: under `srun --gpus-per-task=1` each rank sees only its own, as number 0.
std::optional<Device> own_card(const ProcessGroup& world);

}  // namespace dist

namespace detail {
int run_as_main(const std::function<int(dist::ProcessGroup&)>& body,
                const dist::RunOptions& options);
}

namespace dist {

/// `spawn` for `main` to return: it prints the error and gives an exit status. `body` may return
/// one too.
template <class Body>
int run(Body&& body, const RunOptions& options = {}) {
  return detail::run_as_main(
      [&](ProcessGroup& world) -> int {
        if constexpr (std::is_void_v<decltype(body(world))>) {
          body(world);
          return 0;
        } else {
          return body(world);
        }
      },
      options);
}

}  // namespace dist
}  // namespace shardgrad
