#pragma once

#include <optional>

#include "shardgrad/distributed/transport/rendezvous.h"

// What launchers tell their processes.
namespace shardgrad::detail {

/// Null if the variable is unset or empty. Throws if it is not a whole number from `least` on.
std::optional<int> number_from_environment(const char* name, int least = 1);

/// `shardgrad run` counts as torchrun.
enum class Launcher : std::uint8_t { torchrun, mpirun, srun };

struct Launch {
  Launcher launcher;
  int rank;
  int world_size;
};

/// Null for a process that was started on its own, which includes the only task of a Slurm step.
std::optional<Launch> detect_launch();

/// Whether MPI should connect the ranks, and not Gloo. Rank 0 warns if srun offers a way to start
/// MPI that goes unused.
bool prefers_mpi(const Launch& launch);

/// For a process that runs alone, in case the user expects Slurm to have started more.
void warn_of_idle_tasks();

RendezvousSettings rendezvous_settings(const Launch& launch, double timeout_seconds);

}  // namespace shardgrad::detail
