#include "processes.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstring>

#include "training/require.h"

namespace tools {
namespace {

using samples::require;

struct Pipe {
  Pipe() {
    std::array<int, 2> ends{};
    const bool made = pipe2(ends.data(), O_CLOEXEC) == 0;
    require(made, "cannot make a pipe: {}", std::strerror(errno));
    reading = ends[0];
    writing = ends[1];
  }
  int reading;
  int writing;
};

/// Each labelled rank needs two pipes, and the usual limit is 1,024 files.
void allow_pipes_for_most_ranks() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = std::clamp<rlim_t>(4096, limit.rlim_cur, limit.rlim_max);
  setrlimit(RLIMIT_NOFILE, &limit);
}

pid_t checked_fork() {
  const pid_t id = fork();
  require(id >= 0, "cannot start a process: {}", std::strerror(errno));
  return id;
}

}  // namespace

// A launcher that is killed cannot end its ranks. So a helper process, the keeper, leads the ranks'
// process group. It waits on a pipe that closes however the launcher ends, and then kills the
// group.
Processes::Processes(bool label) : label_(label) {
  if (label) allow_pipes_for_most_ranks();
  const Pipe lifeline;
  keeper_ = checked_fork();
  if (keeper_ == 0) {
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, nullptr);
    setpgid(0, 0);
    prctl(PR_SET_NAME, "rank-keeper");
    close(lifeline.writing);
    for (char byte = 0; read(lifeline.reading, &byte, 1) > 0;) {
    }
    kill(0, SIGKILL);
  }
  setpgid(keeper_, keeper_);
  close(lifeline.reading);
  lifeline_ = lifeline.writing;
}

Processes::~Processes() {
  signal(SIGKILL);
  close(lifeline_);
  for (const auto& [id, rank] : ranks_) {
    kill(id, SIGKILL);  // in case it has left the group
    waitpid(id, nullptr, 0);
  }
  waitpid(keeper_, nullptr, 0);
  while (relay(0)) {
  }
  for (const Output& output : outputs_) close(output.from);
}

int Processes::capture(std::FILE* to, int rank) {
  const Pipe pipe;
  outputs_.push_back({pipe.reading, to, rank});
  return pipe.writing;
}

void Processes::start(int rank, std::vector<std::string> command, const Environment& environment) {
  std::vector<char*> arguments(command.size() + 1);
  for (std::size_t i = 0; i < command.size(); ++i) arguments[i] = command[i].data();
  const int out = label_ ? capture(stdout, rank) : dup(STDOUT_FILENO);
  const int err = label_ ? capture(stderr, rank) : dup(STDERR_FILENO);
  const Pipe failure;  // carries errno if exec fails; a successful exec closes it

  const pid_t id = checked_fork();
  if (id == 0) {
    setpgid(0, keeper_);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    std::signal(SIGTTOU, SIG_IGN);  // the group is not the terminal's foreground
    dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    dup2(out, STDOUT_FILENO);
    dup2(err, STDERR_FILENO);
    close(out);
    close(err);
    for (const auto& [name, value] : environment) setenv(name.c_str(), value.c_str(), 1);
    execvp(arguments[0], arguments.data());
    const int reason = errno;
    _exit(write(failure.writing, &reason, sizeof reason) > 0 ? 127 : 126);
  }
  ranks_[id] = rank;
  for (const int descriptor : {out, err, failure.writing}) close(descriptor);
  int reason = 0;
  const bool started = read(failure.reading, &reason, sizeof reason) <= 0;
  close(failure.reading);
  require(started, "cannot start {}: {}", command[0], std::strerror(reason));
}

void Processes::signal(int number) const { kill(-keeper_, number); }

bool Processes::relay(int milliseconds) {
  constexpr std::size_t longest_line = 1 << 16;
  std::vector<pollfd> watched;
  watched.reserve(outputs_.size());
  for (const Output& output : outputs_) watched.push_back({output.from, POLLIN});
  if (::poll(watched.data(), watched.size(), milliseconds) <= 0) return false;

  for (std::size_t i = 0; i < outputs_.size(); ++i) {
    if (watched[i].revents == 0) continue;
    auto& [from, to, rank, text] = outputs_[i];
    std::array<char, 4096> buffer;
    const ssize_t count = read(from, buffer.data(), buffer.size());
    if (count > 0) text.append(buffer.data(), count);
    if (count <= 0) close(std::exchange(from, -1));
    if (!text.empty() && text.back() != '\n' && (count <= 0 || text.size() > longest_line))
      text += '\n';
    for (std::size_t end = 0; (end = text.find('\n')) != std::string::npos;
         text.erase(0, end + 1)) {
      const std::string line = fmt::format("[rank {}] {}\n", rank, text.substr(0, end));
      std::fwrite(line.data(), 1, line.size(), to);  // fmt::print would throw on a closed pipe
    }
    std::fflush(to);
  }
  std::erase_if(outputs_, [](const Output& output) { return output.from < 0; });
  return true;
}

std::optional<Processes::Exit> Processes::poll() {
  relay(10);
  for (const auto& entry : ranks_) {
    const auto [id, rank] = entry;
    int status = 0;
    if (waitpid(id, &status, WNOHANG) != id) continue;
    ranks_.erase(id);
    relay(0);  // print the rank's last output before the launcher reports its end
    return Exit{rank, id, status};
  }
  return std::nullopt;
}

}  // namespace tools
