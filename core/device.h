#pragma once

#include <cstdint>
#include <iosfwd>
#include <string>
#include <string_view>

/// Tensors, their ops and autograd. The rest of the library is in the namespaces within this one.
namespace shardgrad {

/// The kind of processor, which decides the kernels that an op runs.
enum class DeviceType : std::uint8_t {
  cpu,  ///< the host
  cuda  ///< an NVIDIA GPU
};

/// Where a tensor lives. CPU devices with different indices share the machine's memory, but each
/// has its own `memory_stats`, and an op does not mix their tensors.
struct Device {
  DeviceType type = DeviceType::cpu;  ///< the CPU unless set
  int index = 0;                      ///< which device of that type, from 0

  /// Reads "cpu", "cuda" or either with an index, as in "cuda:1".
  static Device parse(std::string_view text);
  bool operator==(const Device&) const = default;
};

/// The default device, "cpu:0".
inline constexpr Device cpu{};

/// The text that `Device::parse` reads, such as "cpu" or "cuda:0".
std::string to_string(Device device);
/// Prints what `to_string` returns.
std::ostream& operator<<(std::ostream& stream, Device device);

}  // namespace shardgrad
