#include "shardgrad/distributed/launching/environment.h"

#include <fcntl.h>
#include <unistd.h>

#include <charconv>
#include <cstdio>
#include <cstdlib>

#include "shardgrad/core/check.h"
#include "shardgrad/distributed/transport/mpi.h"

namespace shardgrad::detail {
namespace {

std::string text_from_environment(const char* name, const char* otherwise = "") {
  const char* text = std::getenv(name);
  return text != nullptr && *text != '\0' ? text : otherwise;
}

bool is_set(const char* name) { return !text_from_environment(name).empty(); }

std::optional<Launch> read_launch(Launcher launcher, const char* rank_name, const char* size_name) {
  const std::optional<int> size = number_from_environment(size_name);
  const std::optional<int> rank = size ? number_from_environment(rank_name, 0) : std::nullopt;
  if (!rank) return std::nullopt;
  check(*rank < *size, "{} is {}, but {} is {}", rank_name, *rank, size_name, *size);
  return Launch{launcher, *rank, *size};
}

/// `srun -n 4 --pty bash` leaves four tasks in the environment, but the other three shells are
/// gone. Unlike a script, an interactive shell gives each command a process group of its own.
bool typed_into_srun_shell() {
  if (!is_set("SLURM_PTY_PORT") || getpgrp() == getsid(0)) return false;
  const int terminal = open("/dev/tty", O_RDONLY | O_CLOEXEC);  // a later step has none
  if (terminal >= 0) close(terminal);
  return terminal >= 0;
}

/// The first name in a Slurm node list, such as "gpu[01-04,07],cpu1" or "rack[1-2]node[3-4]".
std::string first_node(std::string_view list) {
  std::string name;
  bool in_brackets = false;
  bool past_first = false;
  for (const char letter : list) {
    if (letter == ',' && !in_brackets) break;
    if (letter == '[' || letter == ']') {
      in_brackets = letter == '[';
      past_first = false;
    } else if (in_brackets && (letter == ',' || letter == '-')) {
      past_first = true;
    } else if (!past_first) {
      name += letter;
    }
  }
  return name;
}

/// Task 0 runs on the step's first node. Steps that start together get different ports, below those
/// that Linux hands out.
Endpoint meeting_place_of_step() {
  const std::int64_t job = number_from_environment("SLURM_JOB_ID", 0).value_or(0);
  const std::int64_t step = number_from_environment("SLURM_STEP_ID", 0).value_or(0);
  return {first_node(text_from_environment("SLURM_STEP_NODELIST", "127.0.0.1")),
          static_cast<int>(20000 + (job * 101 + step) % 6997)};
}

/// What tells this job from another that meets at the same place.
std::string job_name(Launcher launcher) {
  if (launcher == Launcher::srun)
    return text_from_environment("SLURM_JOB_ID") + '.' + text_from_environment("SLURM_STEP_ID");
  return text_from_environment(
      launcher == Launcher::mpirun ? "PMIX_NAMESPACE" : "TORCHELASTIC_RUN_ID", "none");
}

}  // namespace

std::optional<int> number_from_environment(const char* name, int least) {
  const std::string text = text_from_environment(name);
  if (text.empty()) return std::nullopt;
  int number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  check(error == std::errc() && *end == '\0' && number >= least,
        "{} must be a whole number from {} on, got '{}'", name, least, text);
  return number;
}

std::optional<Launch> detect_launch() {
  // The innermost launcher first: the others are often started by srun.
  if (auto launch = read_launch(Launcher::torchrun, "RANK", "WORLD_SIZE")) return launch;
  if (auto launch = read_launch(Launcher::mpirun, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"))
    return launch;
  const auto step = read_launch(Launcher::srun, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS");
  // These are MPICH's, but `srun --mpi=pmi2` sets them too, and a step inside that inherits them.
  const auto pmi = read_launch(Launcher::mpirun, "PMI_RANK", "PMI_SIZE");
  if (pmi && (!step || is_set("MPI_LOCALNRANKS") || pmi->world_size > step->world_size)) return pmi;
  if (step && step->world_size > 1 && !typed_into_srun_shell()) return step;
  // Carrying on would train several copies that never talk to each other.
  check(number_from_environment("WORLD_SIZE").value_or(1) == 1,
        "WORLD_SIZE is set, but RANK is not");
  return std::nullopt;
}

bool prefers_mpi(const Launch& launch) {
  if (launch.launcher != Launcher::srun) return launch.launcher == Launcher::mpirun;
#ifdef SHARDGRAD_WITH_GLOO
  // MPI cannot be tried, because it aborts if it does not speak what srun offers.
  const bool pmix = text_from_environment("PMIX_NAMESPACE")
                        .ends_with('.' + text_from_environment("SLURM_STEP_ID"));
  const bool pmi = number_from_environment("PMI_SIZE") == launch.world_size;
  if (linked_mpi() == Mpi::none) return false;
  const bool open_mpi = linked_mpi() == Mpi::open_mpi;
  if (open_mpi ? pmix : pmi) return true;
  if ((pmix || pmi) && launch.rank == 0) {
    fmt::print(stderr,
               "warning: using Gloo, because {} usually needs srun --mpi={}; to use MPI all the "
               "same, ask for the back end mpi\n",
               open_mpi ? "Open MPI" : "MPICH", open_mpi ? "pmix" : "pmi2");
  }
  return false;
#else
  return true;
#endif
}

void warn_of_idle_tasks() {
  const std::string tasks = text_from_environment("SLURM_NTASKS", "1");
  if (tasks == "1") return;
  fmt::print(
      stderr,
      "warning: this is one rank, though Slurm has room for {} tasks; srun starts them all\n",
      tasks);
}

RendezvousSettings rendezvous_settings(const Launch& launch, double timeout_seconds) {
  const bool srun = launch.launcher == Launcher::srun;
  const Endpoint usual = srun ? meeting_place_of_step() : Endpoint{"127.0.0.1", 29500};
  Endpoint master{text_from_environment("MASTER_ADDR", usual.host.c_str()),
                  number_from_environment("MASTER_PORT").value_or(usual.port)};
  check(master.port <= 65535, "MASTER_PORT must be at most 65535, got {}", master.port);
  const bool agent = launch.launcher == Launcher::torchrun &&
                     text_from_environment("TORCHELASTIC_USE_AGENT_STORE") == "True";
  const bool one_machine = srun ? number_from_environment("SLURM_STEP_NUM_NODES") == 1
                                : number_from_environment("LOCAL_WORLD_SIZE") == launch.world_size;
  if (one_machine && !agent && is_machine_name(master.host)) master.host = "127.0.0.1";
  const std::string job = job_name(launch.launcher);
  const std::chrono::duration<double> timeout(std::min(timeout_seconds, 1e9));
  return {.master = master,
          .rank = launch.rank,
          .world_size = launch.world_size,
          .job = job + '\n' + text_from_environment("SHARDGRAD_TOKEN"),
          .agent_key = agent ? fmt::format("/shardgrad/{}/", job) : "",
          .deadline = Clock::now() + std::chrono::duration_cast<Clock::duration>(timeout),
          .one_machine = one_machine};
}

}  // namespace shardgrad::detail
