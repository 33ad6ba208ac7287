#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

namespace support {

using Words = std::vector<std::string>;

inline Words operator+(Words first, const Words& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

struct Outcome {
  int status;  ///< 128 + the signal, if one ended it
  std::string out;
  std::string err;
};

/// Runs a program to its end, without a shell. One that takes two minutes is ended.
Outcome run(const Words& command);

/// One of the project's programs.
Words program(const std::string& name);

bool have_mpi();
/// What goes before a program to start it on this machine alone, as any user and on any cores.
Words mpirun(int ranks);

/// Runs a trainer, which must succeed, and returns the lines of its log.
std::vector<nlohmann::json> train(const Words& command);

}  // namespace support
