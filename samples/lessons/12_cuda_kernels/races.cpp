#include "races.h"

#include <fmt/core.h>

#include "cuda_sim/kernels/grid.h"

namespace {

/// Whether every card finishes `earlier` before it starts `later`.
bool is_ordered(const Access& earlier, const Access& later) {
  if (earlier.block != later.block) return false;
  if (earlier.thread == later.thread || earlier.barriers < later.barriers) return true;
  return earlier.thread / warpSize == later.thread / warpSize &&
         earlier.warp_barriers < later.warp_barriers;
}

const char* verb(const Access& access) { return access.is_write ? "writes" : "reads"; }

}  // namespace

const Access* RaceFinder::note(const void* address, const Access& access) {
  auto& [last_write, reads] = histories_[address];
  if (last_write && !is_ordered(*last_write, access)) return &*last_write;
  if (!access.is_write) {
    reads.push_back(access);
    return nullptr;
  }
  for (const Access& read : reads)
    if (!is_ordered(read, access)) return &read;
  // Whatever is ordered after this write is ordered after those reads too.
  reads.clear();
  last_write = access;
  return nullptr;
}

std::string describe_race(const Access& earlier, const Access& later, const std::string& place) {
  const std::string race =
      earlier.block == later.block
          ? fmt::format(
                "thread {} {} {} and thread {} {} it, with no barrier in between (barriers passed "
                "so far: {})",
                earlier.thread, verb(earlier), place, later.thread, verb(later), later.barriers)
          : fmt::format(
                "thread {} of block {} {} {} and thread {} of block {} {} it, and blocks "
                "cannot wait for each other",
                earlier.thread, earlier.block, verb(earlier), place, later.thread, later.block,
                verb(later));
  return fmt::format("a race: {}. Even += is not atomic, but a read and then a write", race);
}
