#pragma once

#include <sys/types.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

namespace tools {

using Environment = std::map<std::string, std::string>;

/// The ranks of one attempt on this machine. They and all their children end with this object, and
/// also if this process is killed.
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

  /// Returns the end that the rank writes to.
  int capture(std::FILE* to, int rank);
  bool relay(int milliseconds);

  bool label_;
  pid_t keeper_;
  int lifeline_;
  std::map<pid_t, int> ranks_;
  std::vector<Output> outputs_;
};

}  // namespace tools
