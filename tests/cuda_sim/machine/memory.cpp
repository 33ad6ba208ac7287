#include "cuda_sim/machine/memory.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>

#include "cuda_sim/machine/asan.h"
#include "cuda_sim/machine/state.h"

namespace cuda_sim {
namespace {

// A slot is an allocation between two guards. Slots start at multiples of 512, so that data is
// aligned to 256 bytes and no more. All of an arena but its live data is NaN, and poisoned.
constexpr std::size_t guard_bytes = 256;
constexpr std::size_t growth_bytes = std::size_t{2} << 20U;
/// Freed slots wait this long for reuse, so that a late reader finds NaN.
constexpr std::size_t quarantine_bytes = std::size_t{8} << 20U;

struct Heap {
  Usage usage;
  std::map<std::byte*, std::size_t> gaps;
  std::deque<AllocationPtr> quarantine;
  std::size_t quarantined = 0;
};

struct Memory {
  std::array<Heap, max_devices> heaps;
  std::map<const std::byte*, AllocationPtr> allocations;
  std::size_t awaiting_free = 0;
};
Memory& memory() { return immortal<Memory>(); }

std::size_t round_up(std::size_t size, std::size_t unit) { return (size + unit - 1) / unit * unit; }
std::size_t slot_size(std::size_t size) { return round_up(size + 2 * guard_bytes, 512); }

void add_gap(Heap& heap, std::byte* start, std::size_t size) {
  if (const auto next = heap.gaps.find(start + size); next != heap.gaps.end()) {
    size += next->second;
    heap.gaps.erase(next);
  }
  const auto gap = heap.gaps.emplace(start, size).first;
  if (gap == heap.gaps.begin()) return;
  if (const auto before = std::prev(gap); before->first + before->second == start) {
    before->second += size;
    heap.gaps.erase(gap);
  }
}

void erase_data(std::byte* start, std::size_t size) {
  std::memset(start, nan_byte, size);
  ASAN_POISON_MEMORY_REGION(start, round_up(size, 8));
}

std::byte* take_slot(int device, std::size_t size) {
  Heap& heap = memory().heaps[device];
  const auto gap = std::ranges::find_if(heap.gaps, [&](auto& free) { return free.second >= size; });
  if (gap == heap.gaps.end()) {
    const std::size_t growth = round_up(size, growth_bytes);
    std::byte* fresh = grow_arena(device, growth);
    if (fresh == nullptr) return nullptr;
    expose(only(device));
    erase_data(fresh, growth);
    add_gap(heap, fresh, growth);
    return take_slot(device, size);
  }
  const auto [start, available] = *gap;
  heap.gaps.erase(gap);
  if (available > size) heap.gaps.emplace(start + size, available - size);
  return start;
}

std::string describe(const Allocation& allocation) {
  return fmt::format("the {} bytes at {} {}", allocation.size, fmt::ptr(allocation.data),
                     allocation.device == Allocation::host
                         ? "on the host"
                         : fmt::format("on device {}", allocation.device));
}

void recycle_oldest(Heap& heap) {
  const AllocationPtr oldest = std::move(heap.quarantine.front());
  heap.quarantine.pop_front();
  heap.quarantined -= slot_size(oldest->size);
  memory().allocations.erase(oldest->data);
  add_gap(heap, oldest->data - guard_bytes, slot_size(oldest->size));
  if (repair({oldest->data, oldest->size})) {
    raise_fault(cudaErrorIllegalAddress, describe(*oldest) + " were written after being freed");
  }
}

}  // namespace

bool repair([[maybe_unused]] std::span<std::byte> unused) {
#ifdef CUDA_SIM_ASAN
  return false;
#else
  const bool intact = unused[0] == std::byte{nan_byte} &&
                      std::memcmp(unused.data(), unused.data() + 1, unused.size() - 1) == 0;
  if (!intact) std::memset(unused.data(), nan_byte, unused.size());
  return !intact;
#endif
}

Usage& usage(int device) { return memory().heaps[device].usage; }

std::size_t capacity() {
  static const std::size_t bytes = environment_number("CUDA_SIM_MEMORY", std::size_t{4} << 30U);
  return bytes;
}

AllocationPtr allocate(int device, std::size_t size, bool pooled) {
  void* data = nullptr;
  if (device == Allocation::host) {
    if (posix_memalign(&data, guard_bytes, size) != 0) return nullptr;
    std::memset(data, nan_byte, size);
  } else {
    Usage& used = usage(device);
    if (size > capacity() - used.total) return nullptr;
    std::byte* slot = take_slot(device, slot_size(size));
    if (slot == nullptr) return nullptr;
    data = slot + guard_bytes;
    used.total += size;
    if (pooled) used.pooled += size;
    used.pooled_peak = std::max(used.pooled_peak, used.pooled);
    ++state().counters.allocations;
  }
  auto allocation = std::make_shared<Allocation>(Allocation{
      .data = static_cast<std::byte*>(data), .size = size, .device = device, .pooled = pooled});
  memory().allocations[allocation->data] = allocation;
  return allocation;
}

void begin_life(Allocation& allocation) {
  if (allocation.stage != Allocation::Stage::promised) return;
  allocation.stage = Allocation::Stage::live;
  if (allocation.device == Allocation::host) return;
  ASAN_UNPOISON_MEMORY_REGION(allocation.data, allocation.size);
  expose(only(allocation.device));
  if (repair({allocation.data, allocation.size})) {
    raise_fault(cudaErrorIllegalAddress,
                describe(allocation) + " were written before their stream allocated them");
  }
}

void request_free(Allocation& allocation) {
  allocation.free_requested = true;
  if (allocation.device == Allocation::host) return;
  memory().awaiting_free += allocation.size;
  usage(allocation.device).total -= allocation.size;
  if (allocation.pooled) usage(allocation.device).pooled -= allocation.size;
}

void end_life(const AllocationPtr& allocation) {
  const Allocation::Stage before = std::exchange(allocation->stage, Allocation::Stage::freed);
  if (allocation->device == Allocation::host) {
    memory().allocations.erase(allocation->data);
    std::free(allocation->data);
    return;
  }
  memory().awaiting_free -= allocation->size;
  expose(only(allocation->device));
  if (before == Allocation::Stage::live) erase_data(allocation->data, allocation->size);

  Heap& heap = memory().heaps[allocation->device];
  while (heap.quarantined > quarantine_bytes) recycle_oldest(heap);
  heap.quarantine.push_back(allocation);
  heap.quarantined += slot_size(allocation->size);

  check_guards(*allocation);
  if (before == Allocation::Stage::promised) {
    raise_fault(cudaErrorIllegalAddress,
                describe(*allocation) + " were freed before their stream allocated them");
  }
}

std::size_t bytes_awaiting_free() { return memory().awaiting_free; }

AllocationPtr find_allocation(const void* address) {
  const auto* byte = static_cast<const std::byte*>(address);
  const auto after = memory().allocations.upper_bound(byte);
  if (after == memory().allocations.begin()) return nullptr;
  const AllocationPtr& candidate = std::prev(after)->second;
  return byte <= candidate->data + candidate->size ? candidate : nullptr;
}

DeviceSet reachable_from(int device) {
  DeviceSet reachable = only(device);
  for (int owner = 0; owner < device_count(); ++owner) {
    if ((usage(owner).pool_peers & only(device)) != 0) reachable |= only(owner);
  }
  return reachable;
}

void check_guards(const Allocation& allocation) {
  std::byte* slot = allocation.data - guard_bytes;
  const bool before = repair({slot, guard_bytes});
  const bool after = repair({allocation.data + allocation.size, slot + slot_size(allocation.size)});
  if (before || after) {
    throw Violation(
        cudaErrorIllegalAddress,
        fmt::format("out-of-bounds write {} {}", after ? "after" : "before", describe(allocation)));
  }
}

const Allocation& Footprint::add(const char* name, const void* start, std::size_t bytes) {
  AllocationPtr allocation = find_allocation(start);
  require(allocation != nullptr, "{} ({}) is in neither device nor pinned memory", name, start);
  require(!allocation->free_requested, "{} ({}) has been freed", name, start);
  const auto offset =
      static_cast<std::size_t>(static_cast<const std::byte*>(start) - allocation->data);
  require(bytes <= allocation->size - offset,
          "{} is out of bounds: {} bytes at offset {} of an allocation of {}", name, bytes, offset,
          allocation->size);
  return *uses_.emplace_back(Use{name, std::move(allocation)}).allocation;
}

void Footprint::add_for(int device, const char* name, const void* start, std::size_t bytes) {
  const Allocation& allocation = add(name, start, bytes);
  const int owner = allocation.device;
  require(owner == Allocation::host || owner == device ||
              (allocation.pooled && (reachable_from(device) & only(owner)) != 0),
          "{} is on device {}, which device {} cannot access", name, owner, device);
}

void Footprint::check_live() const {
  for (const auto& [name, allocation] : uses_) {
    if (allocation->stage == Allocation::Stage::live) continue;
    const bool freed = allocation->stage == Allocation::Stage::freed;
    throw Violation(
        cudaErrorIllegalAddress,
        fmt::format("{} uses {} {} them: a wait between streams is missing", name,
                    describe(*allocation),
                    freed ? "after another stream freed" : "before another stream allocated"));
  }
}

}  // namespace cuda_sim
