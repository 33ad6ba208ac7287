#pragma once

#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "grading/checks.h"

// Shows a check what the ranks did, and in which order. A trace's times are not used.
namespace course {

/// One thing that a rank did, such as an op, a send or a wait.
struct Span {
  int rank;
  std::string name;
  std::string category;
  /// For communication, a name that all ranks that took part agree on.
  std::string group;
};

/// The value of `key` in a line of a trace, without its quotes. It is empty if the key is missing.
inline std::string field_of(const std::string& line, const std::string& key) {
  const std::string opening = fmt::format(R"("{}":)", key);
  const std::size_t found = line.find(opening);
  if (found == std::string::npos) return "";
  const std::size_t start = found + opening.size();
  if (line[start] == '"') return line.substr(start + 1, line.find('"', start + 1) - start - 1);
  return line.substr(start, line.find_first_of(",}", start) - start);
}

/// Every rank calls this together, and runs `body`. Rank 0 gets the spans of all ranks, each rank's
/// in the order of their ends. The other ranks get none.
inline std::vector<Span> spans_of(const ProcessGroup& world, const std::function<void()>& body) {
  const std::filesystem::path path =
      std::filesystem::temp_directory_path() / fmt::format("lesson_trace.{}.json", getpid());
  sg::dist::Trace trace(world);
  body();
  trace.save(path);
  if (world.rank() != 0) return {};

  std::vector<Span> spans;
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (field_of(line, "ph") != "X") continue;
    spans.push_back({.rank = std::stoi(field_of(line, "pid")),
                     .name = field_of(line, "name"),
                     .category = field_of(line, "cat"),
                     .group = field_of(line, "group")});
  }
  std::filesystem::remove(path);
  return spans;
}

}  // namespace course
