#include <arpa/inet.h>
#include <sched.h>
#include <shardgrad/shardgrad.h>
#include <sys/wait.h>
#include <unistd.h>

#include <charconv>
#include <chrono>
#include <csignal>
#include <cstring>
#include <random>

#include "commands.h"
#include "processes.h"
#include "training/require.h"

namespace tools {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using samples::require;

volatile std::sig_atomic_t pending_signal = 0;

int cores() {
  cpu_set_t usable{};
  sched_getaffinity(0, sizeof usable, &usable);
  return CPU_COUNT(&usable);
}

int free_port() {
  const int probe = socket(AF_INET, SOCK_STREAM, 0);
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof address;
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  const bool found = bind(probe, generic, size) == 0 && getsockname(probe, generic, &size) == 0;
  require(found, "cannot find a free port: {}", std::strerror(errno));
  close(probe);
  return ntohs(address.sin_port);
}

std::int64_t number_in(const std::string& text, std::int64_t most, const char* expected) {
  std::int64_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  require(error == std::errc() && *end == '\0' && number >= 1 && number <= most,
          "{} from 1 to {}, got '{}'", expected, most, text);
  return number;
}

struct Job {
  std::string per_node = "1";
  std::int64_t nodes = 1;
  std::int64_t node_rank = 0;
  std::string address = "127.0.0.1";
  std::int64_t port = 0;
  std::string endpoint;
  std::string run_id;
  std::int64_t max_restarts = 0;
  bool label = false;
  std::vector<std::string> command;

  std::optional<int> parse(int argc, char** argv);
  std::int64_t local_size() const;
  Environment environment(std::int64_t local_rank, std::int64_t restarts,
                          std::int64_t meeting_port) const;
};

std::optional<int> Job::parse(int argc, char** argv) {
  sg::training::CommandLine flags(
      "shardgrad run [OPTIONS] PROGRAM [ARGUMENT...]\nStarts a program once for each rank of this "
      "machine, with torchrun's flags and environment.",
      "  shardgrad run --nproc_per_node=2 train_gpt --data book.txt\n"
      "  shardgrad run --nnodes=2 --node_rank=0 --master_addr=10.0.0.1 --max_restarts=3 \\\n"
      "      train_gpt --data book.txt --save run --save-every 100 --resume run\n");
  std::string backend = "static";
  std::int64_t tee = 0;
  bool standalone = false;
  bool no_python = false;
  flags.text("--nproc_per_node,--nproc-per-node", per_node,
             "Ranks on each machine: a number, cpu, gpu or auto", "N");
  flags.integer("--nnodes", nodes, "Machines", 1, 1024);
  flags.integer("--node_rank,--node-rank", node_rank, "This machine's number", 0, 1023);
  flags.text("--master_addr,--master-addr", address, "Where rank 0 listens; by default loopback",
             "HOST");
  flags.integer("--master_port,--master-port", port,
                "By default a free one, or 29500 with several machines", 1, 65535);
  flags.text("--rdzv_endpoint,--rdzv-endpoint", endpoint, "The two above as one", "HOST[:PORT]");
  flags.text("--rdzv_id,--rdzv-id", run_id, "Ranks with another run id are refused", "ID");
  flags.choice("--rdzv_backend,--rdzv-backend", backend, "Machines always have fixed numbers",
               {"static", "c10d"});
  flags.integer("--max_restarts,--max-restarts", max_restarts,
                "Start a failed job again this often", 0);
  flags.toggle("--label", label, "Start each line of output with its rank");
  flags.integer("--tee,-t", tee, "torchrun's way to say --label", 0, 3);
  flags.toggle("--standalone", standalone, "One machine, which is the default");
  flags.toggle("--no_python,--no-python", no_python, "Taken for torchrun's sake");
  flags.command(command);
  if (const auto status = flags.parse(argc, argv)) return status;

  require(node_rank < nodes, "--node_rank {} is not below --nnodes {}", node_rank, nodes);
  require(nodes == 1 || !standalone, "--standalone needs --nnodes 1, got {}", nodes);
  require(nodes == 1 || backend == "static" || flags.given("--node_rank"),
          "machines are not numbered for you: give each its --node_rank");
  label = label || tee > 0;
  if (!endpoint.empty()) {
    const std::size_t colon = endpoint.ends_with(']') ? std::string::npos : endpoint.rfind(':');
    address = endpoint.substr(0, colon);
    std::erase_if(address, [](char letter) { return letter == '[' || letter == ']'; });
    if (colon != std::string::npos && !endpoint.ends_with(":0"))
      port = number_in(endpoint.substr(colon + 1), 65535, "--rdzv_endpoint: expected a port");
  }
  if (run_id.empty()) run_id = nodes == 1 ? fmt::format("{:08x}", std::random_device()()) : "none";
  if (port == 0 && nodes > 1) port = 29500;
  return std::nullopt;
}

std::int64_t Job::local_size() const {
  if (per_node == "gpu" || (per_node == "auto" && sg::cuda::is_available())) {
    require(sg::cuda::is_available(), "--nproc_per_node gpu: there is no CUDA device");
    return sg::cuda::device_count();
  }
  if (per_node == "cpu" || per_node == "auto") return cores();
  return number_in(per_node, 1024, "--nproc_per_node: expected cpu, gpu, auto or a number");
}

Environment Job::environment(std::int64_t local_rank, std::int64_t restarts,
                             std::int64_t meeting_port) const {
  using std::to_string;
  const std::int64_t local = local_size();
  Environment variables{{"RANK", to_string(node_rank * local + local_rank)},
                        {"LOCAL_RANK", to_string(local_rank)},
                        {"GROUP_RANK", to_string(node_rank)},
                        {"WORLD_SIZE", to_string(nodes * local)},
                        {"LOCAL_WORLD_SIZE", to_string(local)},
                        {"MASTER_ADDR", address},
                        {"MASTER_PORT", to_string(meeting_port)},
                        {"TORCHELASTIC_RUN_ID", run_id},
                        {"TORCHELASTIC_RESTART_COUNT", to_string(restarts)},
                        {"TORCHELASTIC_MAX_RESTARTS", to_string(max_restarts)},
                        {"TORCHELASTIC_USE_AGENT_STORE", "False"}};
  if (std::getenv("OMP_NUM_THREADS") == nullptr)
    variables["OMP_NUM_THREADS"] = to_string(std::max<std::int64_t>(cores() / local, 1));
  return variables;
}

struct Outcome {
  int status = 0;
  bool signalled = false;
};

/// Passes signals on to the ranks, and waits until all have ended. After a signal or a rank's
/// failure, it waits only for a limited time.
Outcome supervise(Processes& ranks) {
  constexpr auto time_to_save = 120s;
  constexpr auto time_to_explain = 2s;
  Outcome outcome;
  Clock::time_point limit = Clock::time_point::max();
  while (ranks.running() && Clock::now() < limit) {
    if (const int number = pending_signal; number != 0) {
      pending_signal = 0;
      ranks.signal(number);
      outcome.signalled = true;
      limit = std::min(limit, Clock::now() + time_to_save);
    }
    const std::optional<Processes::Exit> exit = ranks.poll();
    if (!exit || exit->status == 0 || outcome.status != 0) continue;
    const int signal = WIFSIGNALED(exit->status) ? WTERMSIG(exit->status) : 0;
    outcome.status = signal != 0 ? 128 + signal : WEXITSTATUS(exit->status);
    fmt::print(stderr, "shardgrad run: rank {} (process {}) {}\n", exit->rank, exit->id,
               signal != 0
                   ? fmt::format("was killed by signal {} (SIG{})", signal,
                                 sigabbrev_np(signal) != nullptr ? sigabbrev_np(signal) : "RT")
                   : fmt::format("exited with status {}", outcome.status));
    ranks.signal(SIGTERM);
    limit = std::min(limit, Clock::now() + time_to_explain);
  }
  if (ranks.running() && outcome.status == 0) {
    fmt::print(stderr, "shardgrad run: killing the ranks, which did not stop within {} s\n",
               time_to_save.count());
    outcome.status = 128 + SIGKILL;
  }
  return outcome;
}

}  // namespace

int run_command(int argc, char** argv) {
  Job job;
  if (const auto status = job.parse(argc, argv)) return *status;
  const std::int64_t local = job.local_size();
  std::signal(SIGCHLD, SIG_DFL);  // if it was ignored, the ranks' statuses would be lost
  for (const int number : {SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGUSR1}) {
    // A signal that was ignored at the start, as under nohup, stays ignored by the launcher and the
    // ranks.
    if (std::signal(number, [](int caught) { pending_signal = caught; }) == SIG_IGN)
      std::signal(number, SIG_IGN);
  }
  // If the reader of the labelled output goes away, treat that as SIGTERM, so that the ranks still
  // get time to save.
  std::signal(SIGPIPE, [](int /*caught*/) { pending_signal = SIGTERM; });

  for (std::int64_t restarts = 0;; ++restarts) {
    const std::int64_t port = job.port != 0 ? job.port : free_port();
    Processes ranks(job.label);
    for (std::int64_t i = 0; i < local; ++i)
      ranks.start(static_cast<int>(job.node_rank * local + i), job.command,
                  job.environment(i, restarts, port));
    const Outcome outcome = supervise(ranks);
    if (outcome.status == 0 || outcome.signalled || restarts == job.max_restarts)
      return outcome.status;
    fmt::print(stderr, "shardgrad run: restart {} of {}\n", restarts + 1, job.max_restarts);
  }
}

}  // namespace tools
