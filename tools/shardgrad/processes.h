#pragma once

#include <sys/types.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

namespace tools {

using Environment = std::map<std::string, std::string>;

/// The processes of this machine's ranks, for one attempt at a job. They and all their children are
/// killed when this object is destroyed, and also if the launcher itself is killed.
class Processes {
 public:
  struct Exit {
    int rank;
    pid_t id;
    int status;  ///< as from waitpid
  };

  /// With `label`, each line of output starts with its rank.
  explicit Processes(bool label);
  Processes(const Processes&) = delete;
  Processes& operator=(const Processes&) = delete;
  ~Processes();

  /// Throws if the program cannot be started.
  void start(int rank, std::vector<std::string> command, const Environment& environment);
  bool running() const { return !ranks_.empty(); }
  void signal(int number) const;
  /// Relays output for a moment, and returns a rank that has ended, if one has.
  std::optional<Exit> poll();

 private:
  struct Output {
    int from;
    std::FILE* to;
    int rank;
    std::string partial_line;
  };

  /// Makes a pipe whose lines are relayed to `to`, and returns the end that the rank writes to.
  int capture(std::FILE* to, int rank);
  bool relay(int milliseconds);

  bool label_;
  pid_t keeper_;
  int lifeline_;
  std::map<pid_t, int> ranks_;
  std::vector<Output> outputs_;
};

}  // namespace tools
