#include "shardgrad/core/device.h"

#include <charconv>
#include <ostream>

#include "shardgrad/core/check.h"

namespace shardgrad {

Device Device::parse(std::string_view text) {
  const std::string_view type = text.substr(0, text.find(':'));
  Device device{.type = type == "cuda" ? DeviceType::cuda : DeviceType::cpu};
  bool valid = type == "cpu" || type == "cuda";
  if (type.size() < text.size()) {
    const auto [end, error] =
        std::from_chars(text.begin() + type.size() + 1, text.end(), device.index);
    valid = valid && error == std::errc() && end == text.end() && device.index >= 0;
  }
  detail::check(valid, "device: expected cpu, cuda, cpu:N or cuda:N, got '{}'", text);
  return device;
}

std::string to_string(Device device) {
  if (device == cpu) return "cpu";
  return fmt::format("{}:{}", device.type == DeviceType::cpu ? "cpu" : "cuda", device.index);
}

std::ostream& operator<<(std::ostream& stream, Device device) {
  return stream << to_string(device);
}

}  // namespace shardgrad
