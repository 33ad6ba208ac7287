#pragma once

#include <gtest/gtest.h>

#include <exception>
#include <source_location>

#include "shardgrad/shardgrad.h"
#include "shardgrad/testing/close.h"
#include "shardgrad/testing/layouts.h"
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

/// Checks for your own tests: of tensors, of an op and its gradients, and of a model on many ranks.
namespace shardgrad::testing {

/// Fails the test unless the tensors have equal shapes and dtypes, and close elements. A failure
/// names the worst element.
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

/// Trains the model that `make()` returns for a few steps on each layout, with threads as ranks.
/// After every step, each rank's loss, parameters and buffers must be those of a run on one rank.
/// `loss(model, batch)` calls the model, and returns a mean or a `training::Total`.
template <class Factory, class Loss>
void check_layouts(const Factory& make, const dist::Dataset& data, const Loss& loss,
                   const std::vector<training::Layout>& layouts, const LayoutOptions& options = {},
                   std::source_location caller = std::source_location::current()) {
  using Model = std::remove_cvref_t<decltype(*make())>;
  const auto trainee = [&](const training::Layout& layout, const dist::ProcessGroup& world) {
    const training::Distributed<Model> model(
        layout, world, make, options.plan.value_or(training::ModelPlan::of<Model>()));
    return Trainee{model, [model, &loss](const dist::Batch& batch) { return loss(model, batch); }};
  };
  detail::fail_test_if_it_throws("check_layouts", caller,
                                 [&] { verify_layouts(trainee, data, layouts, options); });
}

}  // namespace shardgrad::testing
