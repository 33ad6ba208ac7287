#include "support/process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <sstream>

#include "support/checks.h"

namespace support {

Outcome run(const Words& command) {
  const TemporaryFolder folder;
  posix_spawn_file_actions_t redirects;
  posix_spawn_file_actions_init(&redirects);
  posix_spawn_file_actions_addopen(&redirects, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&redirects, STDOUT_FILENO, (folder / "out").c_str(),
                                   O_WRONLY | O_CREAT, 0600);
  posix_spawn_file_actions_addopen(&redirects, STDERR_FILENO, (folder / "err").c_str(),
                                   O_WRONLY | O_CREAT, 0600);

  Words words = Words{"timeout", "--kill-after=5", "120"} + command;
  std::vector<char*> arguments;
  for (std::string& word : words) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  pid_t child = 0;
  const int error =
      posix_spawnp(&child, arguments[0], &redirects, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&redirects);
  if (error != 0)
    throw std::system_error(error, std::generic_category(), "cannot start " + command[0]);

  int status = 0;
  waitpid(child, &status, 0);
  return {WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status),
          read_file(folder / "out"), read_file(folder / "err")};
}

Words program(const std::string& name) {
  return {nearby_or(name, SHARDGRAD_PROGRAM_DIR "/" + name)};
}

bool have_mpi() { return std::filesystem::exists(SHARDGRAD_MPIEXEC); }

Words mpirun(int ranks) {
  // Open MPI's settings, as variables so that other launchers ignore them. Its single-copy
  // transfers need a permission that containers often lack, and it keeps memory at exit.
  return {"env",
          "OMPI_ALLOW_RUN_AS_ROOT=1",
          "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1",
          "OMPI_MCA_rmaps_base_oversubscribe=1",
          "PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe",
          "OMPI_MCA_pml=ob1",
          "OMPI_MCA_btl=self,vader",
          "OMPI_MCA_oob_tcp_if_include=lo",
          "OMPI_MCA_btl_vader_single_copy_mechanism=none",
          "LSAN_OPTIONS=detect_leaks=0",
          SHARDGRAD_MPIEXEC,
          "-n",
          std::to_string(ranks)};
}

std::vector<nlohmann::json> train(const Words& command) {
  const TemporaryFolder folder;
  const Outcome outcome = run(command + Words{"--log", folder / "log.jsonl"});
  if (outcome.status != 0) throw std::runtime_error("the trainer failed: " + outcome.err);
  std::vector<nlohmann::json> lines;
  std::istringstream log(read_file(folder / "log.jsonl"));
  for (std::string line; std::getline(log, line);) lines.push_back(nlohmann::json::parse(line));
  return lines;
}

}  // namespace support
