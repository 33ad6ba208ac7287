#pragma once

#include <omp.h>
#include <sched.h>

#include <vector>

namespace shardgrad::detail {

/// The cores that this process may use. With OMP_PROC_BIND or OMP_PLACES, OpenMP has pinned the
/// main thread to one place, and only OpenMP still knows the others.
inline cpu_set_t usable_cores() {
  cpu_set_t cores{};
  sched_getaffinity(0, sizeof cores, &cores);
  for (int place = 0; place < omp_get_num_places(); ++place) {
    std::vector<int> ids(omp_get_place_num_procs(place));
    omp_get_place_proc_ids(place, ids.data());
    for (const int id : ids) CPU_SET(id, &cores);
  }
  return cores;
}

inline bool overlap(cpu_set_t some, const cpu_set_t& others) {
  CPU_AND(&some, &some, &others);
  return CPU_COUNT(&some) > 0;
}

}  // namespace shardgrad::detail
