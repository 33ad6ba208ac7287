#pragma once

#include <optional>
#include <vector>

#include "ops/op_table.h"

namespace op_tests {

/// Reads one op's part of the fixture, whose layout tests/fixtures/make_ops.py describes.
class PyTorchAnswers {
 public:
  explicit PyTorchAnswers(const Row& row);

  /// Answers come in the order of the cases and their variants. None means that PyTorch refuses.
  std::optional<kit::Answer> next(const Variant& variant);
  bool exhausted() const { return wide_.empty() && narrow_.empty(); }

 private:
  // Reversed, so that the next number is the last.
  std::vector<double> wide_;
  std::vector<double> narrow_;
};

}  // namespace op_tests
