#pragma once

#include "support/checks.h"

namespace support {

/// The tensors of tuning.safetensors whose names begin with `prefix`, without it.
inline sg::StateDict recorded_tuning(const std::string& prefix) {
  sg::StateDict found;
  for (const auto& [name, tensor] : sg::load_safetensors(fixture("tuning.safetensors"))) {
    if (name.starts_with(prefix)) found[name.substr(prefix.size())] = tensor;
  }
  return found;
}

}  // namespace support
