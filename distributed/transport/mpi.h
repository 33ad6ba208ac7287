#pragma once

#include "shardgrad/distributed/transport/transport.h"

namespace shardgrad::detail {

/// Starts MPI if nobody has; it is then finalised at exit. Throws in a build without MPI.
ProcessJob join_mpi_job();

/// Ends every rank of the job. Finalising instead could wait for ever on ranks that are blocked.
[[noreturn]] void abort_mpi_job();

}  // namespace shardgrad::detail
