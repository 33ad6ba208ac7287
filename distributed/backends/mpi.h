#pragma once

#include <memory>

#include "shardgrad/distributed/backends/transport.h"

namespace shardgrad::detail {

struct MpiJob {
  std::unique_ptr<Transport> world;
  /// The ranks on this machine that may run on the same cores as this one, itself included.
  int ranks_sharing_cores = 1;
  int local_rank = 0;
  int local_size = 1;
};

/// Starts MPI if nobody has; it is then finalised at exit. Throws in a build without MPI.
MpiJob join_mpi_job();

/// Ends every rank of the job. Finalising instead could wait for ever on ranks that are blocked.
[[noreturn]] void abort_mpi_job();

}  // namespace shardgrad::detail
