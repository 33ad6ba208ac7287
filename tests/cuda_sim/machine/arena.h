#pragma once

#include <cstddef>

// Each device has its own address range, which faults unless the simulator has exposed it.

namespace cuda_sim {

/// One bit for each device.
using DeviceSet = unsigned;
inline constexpr DeviceSet no_devices = 0;
constexpr DeviceSet only(int device) { return 1U << static_cast<unsigned>(device); }

/// Makes the memory of exactly these devices accessible, at most until the lock is let go.
void expose(DeviceSet devices);

/// Extends a device's range by a multiple of the page size. Null if it cannot grow.
std::byte* grow_arena(int device, std::size_t bytes);

/// The device whose range holds `address`, or -1.
int device_of(const void* address);

}  // namespace cuda_sim
