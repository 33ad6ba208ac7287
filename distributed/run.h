#pragma once

#include <cstdint>
#include <functional>
#include <type_traits>

#include "shardgrad/distributed/process_group.h"

namespace shardgrad {
namespace dist {

enum class Backend : std::uint8_t { detect, threads, mpi, nccl };

struct RunOptions {
  /// Ranks to start as threads; by default SHARDGRAD_RANKS, or 1. A launcher overrides it.
  int ranks = 0;
  /// Detection picks MPI under mpirun or srun and otherwise threads, with NCCL for tensors on a
  /// GPU. Asking for `threads` or `mpi` sends those through the host, so ranks can share a card.
  Backend backend = Backend::detect;
  /// Compute threads per rank; by default OMP_NUM_THREADS, or a fair share of the cores.
  int threads = 0;
  /// How long a collective waits for a rank before it throws.
  double timeout_seconds = 600;
};

/// Runs `body` once per rank. An exception on one rank ends them all, and is thrown here; under
/// MPI, where that cannot be done, it is printed and the job is aborted.
void spawn(const std::function<void(ProcessGroup&)>& body, const RunOptions& options = {});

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
