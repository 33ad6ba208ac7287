#pragma once

#include <shardgrad/shardgrad.h>

namespace op_tests {

/// Sets the number of CPU threads until the end of the scope.
class [[nodiscard]] Threads {
 public:
  explicit Threads(int threads) { shardgrad::set_num_threads(threads); }
  Threads(const Threads&) = delete;
  Threads& operator=(const Threads&) = delete;
  ~Threads() { shardgrad::set_num_threads(before_); }

 private:
  int before_ = shardgrad::get_num_threads();
};

}  // namespace op_tests
