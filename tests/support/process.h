#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "support/checks.h"

namespace support {

using Words = std::vector<std::string>;

inline Words operator+(Words first, const Words& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

/// Split at spaces.
Words words_of(const std::string& text);

struct Outcome {
  int status;  ///< 128 + the signal, if one ended it
  std::string out;
  std::string err;
};

/// A program that runs beside the test, without a shell. It is killed if the test does not wait.
class Process {
 public:
  explicit Process(Words command);
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  pid_t id() const { return id_; }
  std::vector<pid_t> children() const;
  std::string out() const { return read_file(folder_ / "out"); }
  /// One that takes two more minutes is ended.
  Outcome wait();

 private:
  TemporaryFolder folder_;
  pid_t id_ = 0;
};

/// Whether it comes to hold within a minute.
bool eventually(const std::function<bool()>& holds);
bool is_running(pid_t id);
std::string name_of(pid_t id);
/// On loopback.
int free_port();

/// Runs a program to its end, without a shell. One that takes two minutes is ended.
Outcome run(const Words& command);

/// One of the project's programs.
Words program(const std::string& name);

/// The test program itself, running the tests that `filter` names, disabled or not.
Words these_tests(const std::string& filter);

bool have_gloo();
/// `shardgrad run`, on loopback.
Words launcher(int ranks);

bool have_mpi();
/// What goes before a program to start it on this machine alone, as any user and on any cores.
Words mpirun(int ranks);

std::vector<nlohmann::json> read_log(const std::filesystem::path& path);
/// Runs a trainer, which must succeed, and returns the lines of its log.
std::vector<nlohmann::json> train(const Words& command);

}  // namespace support
