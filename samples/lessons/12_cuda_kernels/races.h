#pragma once

#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

/// One read or write of shared or global memory, and how far its thread had come.
struct Access {
  bool is_write;
  unsigned block;
  unsigned thread;
  int barriers;       // calls of __syncthreads so far
  int warp_barriers;  // calls of __syncwarp so far
};

/// The simulator switches threads only at barriers and shuffles, so `s[0] += value` from every
/// thread would give the right sum there, though not on a card. This finds such races in any order.
class RaceFinder {
 public:
  /// Returns an earlier access of another thread that races with this one, or null.
  const Access* note(const void* address, const Access& access);

 private:
  struct History {
    std::optional<Access> last_write;
    std::vector<Access> reads;  // since that write
  };
  std::unordered_map<const void*, History> histories_;
};

/// Explains a race on `place`, such as "parts[0]", to the student.
std::string describe_race(const Access& earlier, const Access& later, const std::string& place);

/// access_hooks.cpp calls this before the answer reads or writes, and the checks define it.
void note_memory(const void* address, bool is_write);
