#pragma once

#include <cstdint>
#include <iosfwd>
#include <string>
#include <string_view>

namespace shardgrad {

enum class DeviceType : std::uint8_t { cpu, cuda };

/// Where a tensor lives. CPU devices with different indices share the machine's memory, but are
/// counted apart and do not mix in an op.
struct Device {
  DeviceType type = DeviceType::cpu;
  int index = 0;

  /// Reads "cpu", "cuda" or either with an index, as in "cuda:1".
  static Device parse(std::string_view text);
  bool operator==(const Device&) const = default;
};

inline constexpr Device cpu{};

std::string to_string(Device device);
std::ostream& operator<<(std::ostream& stream, Device device);

}  // namespace shardgrad
