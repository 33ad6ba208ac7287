#pragma once

#include <exception>
#include <string>

#include "shardgrad/core/error.h"

namespace shardgrad::testing {

/// Runs `check`. If it throws, the message gets `context` in front, and so tells which case failed.
void within(const std::string& context, const auto& check) {
  try {
    check();
  } catch (const std::exception& error) {
    throw Error(context + ": " + error.what());
  }
}

/// Throws unless `fault` is empty.
inline void refuse(const std::string& what, const std::string& fault) {
  if (!fault.empty()) throw Error(what + ": " + fault);
}

}  // namespace shardgrad::testing
