#pragma once

#include <gtest/gtest.h>

#include <exception>
#include <source_location>

#include "shardgrad/shardgrad.h"
#include "shardgrad/testing/close.h"
#include "shardgrad/testing/ops.h"

// Checks for GoogleTest, which docs/testing.md explains. Each fails the running test, at the line
// that called it. Only this header knows GoogleTest, so the kit works with the program's own copy.
namespace shardgrad::detail {

void fail_test_if_it_throws(const char* name, std::source_location caller, const auto& verify) {
  try {
    verify();
  } catch (const std::exception& error) {
    ADD_FAILURE_AT(caller.file_name(), static_cast<int>(caller.line()))
        << name << ": " << error.what();
  }
}

}  // namespace shardgrad::detail

namespace shardgrad::testing {

/// Equal shapes and dtypes, and close elements. A failure names the worst element.
inline void assert_close(const Tensor& actual, const Tensor& expected,
                         const CloseOptions& options = {},
                         std::source_location caller = std::source_location::current()) {
  detail::fail_test_if_it_throws("assert_close", caller, [&] {
    if (const std::string fault = mismatch(actual, expected, options); !fault.empty())
      throw Error(fault);
  });
}

/// Compares the outputs and gradients of `op` with those of `reference`, which runs in float64 on
/// the CPU and may be a plain loop. The example `inputs` are tried in each dtype and on each
/// device: contiguous, column-major, strided, expanded and empty. In float64, backward must also
/// agree with finite differences.
inline void check_op(const Function& op, const Function& reference, const Tensors& inputs,
                     const OpOptions& options = {},
                     std::source_location caller = std::source_location::current()) {
  detail::fail_test_if_it_throws("check_op", caller,
                                 [&] { verify_op(op, reference, inputs, options); });
}

}  // namespace shardgrad::testing
