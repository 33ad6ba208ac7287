#pragma once

#include <cstdint>
#include <string>
#include <utility>

#include "shardgrad/autograd/serialize.h"
#include "shardgrad/core/check.h"

namespace shardgrad::detail {

/// Takes entries out of a state dict, and refuses missing, misshapen and unexpected ones.
class StateReader {
 public:
  StateReader(const char* owner, StateDict state) : owner_(owner), left_(std::move(state)) {}

  Tensor take(const std::string& key, const Shape& shape = {}) {
    const auto entry = left_.extract(key);
    check(!entry.empty(), "load_state_dict: the {}'s state lacks '{}'", owner_, key);
    check(entry.mapped().shape() == shape, "load_state_dict: the {}'s '{}' is {} but should be {}",
          owner_, key, entry.mapped().shape(), shape);
    return entry.mapped();
  }

  std::int64_t take_count(const std::string& key) {
    const double count = take(key).item();
    check(count >= 0 && count < 0x1p53, "load_state_dict: the {}'s '{}' is not a count: {}", owner_,
          key, count);
    return static_cast<std::int64_t>(count);
  }

  void finish() const {
    if (!left_.empty())
      fail("load_state_dict: the {} has no use for '{}'", owner_, left_.begin()->first);
  }

 private:
  const char* owner_;
  StateDict left_;
};

}  // namespace shardgrad::detail
