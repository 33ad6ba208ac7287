#pragma once

#include <stdexcept>
#include <string>

namespace shardgrad {

/// What the library throws. In a job of several ranks the message ends with the thrower's rank.
class Error : public std::runtime_error {
 public:
  explicit Error(const std::string& message);
};

}  // namespace shardgrad
