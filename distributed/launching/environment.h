#pragma once

#include <optional>

#include "shardgrad/distributed/transport/rendezvous.h"

// What launchers tell their processes.
namespace shardgrad::detail {

/// Null if the variable is unset or empty. Throws if it is not a whole number from `least` on.
std::optional<int> number_from_environment(const char* name, int least = 1);

struct Launch {
  /// As mpirun and srun start a job; otherwise as torchrun and `shardgrad run` do.
  bool for_mpi;
  int rank;
  int world_size;
};

/// Null for a process that was started on its own.
std::optional<Launch> detect_launch();

RendezvousSettings rendezvous_settings(const Launch& launch, double timeout_seconds);

}  // namespace shardgrad::detail
