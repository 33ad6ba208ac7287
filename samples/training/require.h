#pragma once

#include <fmt/core.h>
#include <shardgrad/shardgrad.h>

namespace sg = shardgrad;

namespace samples {

template <class... Values>
void require(bool holds, fmt::format_string<const Values&...> message, const Values&... values) {
  if (!holds) throw sg::Error(fmt::format(message, values...));
}

}  // namespace samples
