#pragma once

#include <fmt/core.h>
#include <shardgrad/shardgrad.h>

#include <string>
#include <vector>

// What the lessons share: a grader, and a small model with its data.

namespace sg = shardgrad;
using sg::Tensor;
using sg::dist::ProcessGroup;
using Tensors = std::vector<Tensor>;

inline void expect(bool holds, const std::string& claim) {
  if (!holds) throw sg::Error("not yet right: " + claim);
}

inline void expect_close(const Tensor& yours, const Tensor& expected, const std::string& what,
                         double tolerance = 1e-5) {
  expect(yours.defined() && yours.shape() == expected.shape(),
         what + " should have shape " + to_string(expected.shape()));
  const Tensor error =
      abs(yours.to(sg::cpu) - expected.to(sg::cpu)) / (1 + abs(expected.to(sg::cpu)));
  expect(sg::all(error <= tolerance).item<bool>(),
         fmt::format("{} is off by {:.2g}", what, sg::max(error).item()));
}

/// Runs a lesson on threads, and says whether it passed.
inline int grade(int ranks, const std::function<void(ProcessGroup&)>& lesson) {
  const int status = sg::dist::run(
      lesson, {.ranks = ranks, .backend = sg::dist::Backend::threads, .timeout_seconds = 30});
  fmt::print("{}\n", status == 0 ? "passed" : "failed");
  return status;
}

inline constexpr std::int64_t width = 64;

struct Network : sg::nn::Module {
  Tensor forward(Tensor x) const {
    for (const auto& layer : *layers) x = sg::tanh(layer(x));
    return x;
  }

  sg::nn::Handle<sg::nn::ModuleList<sg::nn::Linear>> layers =
      add<sg::nn::ModuleList<sg::nn::Linear>>("layers", 8, width, width);
};

/// The same weights every time, on every rank.
inline sg::nn::Handle<Network> make_network() {
  sg::manual_seed(0);
  return sg::nn::make<Network>();
}

/// The same batch every time, on every rank.
inline Tensor make_batch(std::int64_t samples) {
  return sg::sin(sg::arange(samples * width).view({samples, width}) * 0.37);
}

inline Tensor loss_of(const Tensor& output) { return sg::mean(sg::pow(output - 1, 2)) * width; }

inline double kilobytes(std::int64_t bytes) { return static_cast<double>(bytes) / 1e3; }
