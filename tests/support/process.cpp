#include "support/process.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <iterator>
#include <sstream>
#include <thread>

#include "support/checks.h"

namespace support {

Words words_of(const std::string& text) {
  std::istringstream stream(text);
  return {std::istream_iterator<std::string>(stream), {}};
}

Process::Process(Words command) {
  posix_spawn_file_actions_t redirects;
  posix_spawn_file_actions_init(&redirects);
  posix_spawn_file_actions_addopen(&redirects, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&redirects, STDOUT_FILENO, (folder_ / "out").c_str(),
                                   O_WRONLY | O_CREAT, 0600);
  posix_spawn_file_actions_addopen(&redirects, STDERR_FILENO, (folder_ / "err").c_str(),
                                   O_WRONLY | O_CREAT, 0600);

  std::vector<char*> arguments;
  for (std::string& word : command) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  const int error =
      posix_spawnp(&id_, arguments[0], &redirects, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&redirects);
  if (error != 0)
    throw std::system_error(error, std::generic_category(), "cannot start " + command[0]);
}

Process::~Process() {
  if (id_ == 0) return;
  kill(id_, SIGKILL);
  waitpid(id_, nullptr, 0);
}

std::vector<pid_t> Process::children() const {
  std::vector<pid_t> found;
  std::error_code gone;
  for (const auto& entry : std::filesystem::directory_iterator("/proc", gone)) {
    std::string line;
    std::getline(std::ifstream(entry.path() / "stat"), line);
    if (line.find(") ") != std::string::npos && std::stoi(line.substr(line.rfind(") ") + 4)) == id_)
      found.push_back(std::stoi(line));
  }
  return found;
}

Outcome Process::wait() {
  int status = 0;
  const auto ended = [&] { return waitpid(id_, &status, WNOHANG) == id_; };
  if (!eventually(ended) && !eventually(ended)) {
    ADD_FAILURE() << "a program hangs: " << read_file(folder_ / "err");
    kill(id_, SIGKILL);
    waitpid(id_, &status, 0);
  }
  id_ = 0;
  return {WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status), out(),
          read_file(folder_ / "err")};
}

bool eventually(const std::function<bool()>& holds) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(1);
  while (!holds()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return true;
}

bool is_running(pid_t id) {
  std::string line;
  std::getline(std::ifstream("/proc/" + std::to_string(id) + "/stat"), line);
  return !line.empty() && line[line.rfind(") ") + 2] != 'Z';
}

std::string name_of(pid_t id) {
  std::string name;
  std::ifstream("/proc/" + std::to_string(id) + "/comm") >> name;
  return name;
}

int free_port() {
  const int probe = socket(AF_INET, SOCK_STREAM, 0);
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof address;
  EXPECT_EQ(bind(probe, reinterpret_cast<sockaddr*>(&address), size), 0);
  getsockname(probe, reinterpret_cast<sockaddr*>(&address), &size);
  ::close(probe);
  return ntohs(address.sin_port);
}

Outcome run(const Words& command) { return Process(command).wait(); }

Words these_tests(const std::string& filter) {
  return {std::filesystem::read_symlink("/proc/self/exe"), "--gtest_color=no",
          "--gtest_also_run_disabled_tests", "--gtest_filter=" + filter};
}

bool have_gloo() {
  return std::ranges::count(sg::dist::available_backends(), "gloo") > 0 &&
         std::filesystem::exists(program("shardgrad")[0]);
}

Words launcher(int ranks) {
  return Words{"env", "GLOO_SOCKET_IFNAME=lo", "NCCL_SOCKET_IFNAME=lo"} + program("shardgrad") +
         Words{"run", "--nproc_per_node=" + std::to_string(ranks)};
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

std::vector<nlohmann::json> read_log(const std::filesystem::path& path) {
  std::vector<nlohmann::json> lines;
  std::ifstream log(path);
  for (std::string line; std::getline(log, line) && !log.eof();)
    lines.push_back(nlohmann::json::parse(line));
  return lines;
}

std::vector<nlohmann::json> train(const Words& command) {
  const TemporaryFolder folder;
  const Outcome outcome = run(command + Words{"--log", folder / "log.jsonl"});
  if (outcome.status != 0) throw std::runtime_error("the trainer failed: " + outcome.err);
  return read_log(folder / "log.jsonl");
}

}  // namespace support
