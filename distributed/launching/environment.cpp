#include "shardgrad/distributed/launching/environment.h"

#include <array>
#include <charconv>
#include <cstdlib>

#include "shardgrad/core/check.h"

namespace shardgrad::detail {
namespace {

std::string text_from_environment(const char* name, const char* otherwise = "") {
  const char* text = std::getenv(name);
  return text != nullptr && *text != '\0' ? text : otherwise;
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
  struct Names {
    bool for_mpi;
    const char* rank;
    const char* size;
  };
  // The innermost launcher first: torchrun is often started by srun.
  constexpr std::array launchers{Names{false, "RANK", "WORLD_SIZE"},
                                 Names{true, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
                                 Names{true, "PMI_RANK", "PMI_SIZE"},
                                 Names{true, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"}};
  for (const Names& names : launchers) {
    const std::optional<int> size = number_from_environment(names.size);
    const std::optional<int> rank = size ? number_from_environment(names.rank, 0) : std::nullopt;
    if (!rank) continue;
    check(*rank < *size, "{} is {}, but {} is {}", names.rank, *rank, names.size, *size);
    return Launch{names.for_mpi, *rank, *size};
  }
  // Carrying on would train several copies that never talk to each other.
  check(number_from_environment("WORLD_SIZE").value_or(1) == 1,
        "WORLD_SIZE is set, but RANK is not");
  return std::nullopt;
}

RendezvousSettings rendezvous_settings(const Launch& launch, double timeout_seconds) {
  static int meetings = 0;
  const int port = number_from_environment("MASTER_PORT").value_or(29500);
  check(port <= 65535, "MASTER_PORT must be at most 65535, got {}", port);
  const bool agent = text_from_environment("TORCHELASTIC_USE_AGENT_STORE") == "True";
  const std::chrono::duration<double> timeout(std::min(timeout_seconds, 1e9));
  return {.master = {text_from_environment("MASTER_ADDR", "127.0.0.1"), port},
          .rank = launch.rank,
          .world_size = launch.world_size,
          .job = text_from_environment("TORCHELASTIC_RUN_ID", "none") + '\n' +
                 text_from_environment("SHARDGRAD_TOKEN"),
          .agent_key =
              agent ? fmt::format("/shardgrad/{}/{}",
                                  text_from_environment("TORCHELASTIC_RESTART_COUNT"), meetings++)
                    : "",
          .deadline = Clock::now() + std::chrono::duration_cast<Clock::duration>(timeout)};
}

}  // namespace shardgrad::detail
