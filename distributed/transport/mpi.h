#pragma once

#include <cstdint>

#include "shardgrad/distributed/transport/transport.h"

namespace shardgrad::detail {

/// A family of MPI libraries. Intel's, Cray's and MVAPICH descend from MPICH, and start as it does.
enum class Mpi : std::uint8_t { none, open_mpi, mpich };

Mpi linked_mpi();

/// Starts MPI if nobody has; it is then finalised at exit. Throws in a build without MPI.
ProcessJob join_mpi_job();

/// Ends every rank of the job. Finalising instead could wait for ever on ranks that are blocked.
[[noreturn]] void abort_mpi_job();

}  // namespace shardgrad::detail
