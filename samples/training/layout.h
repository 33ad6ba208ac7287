#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "training/command_line.h"
#include "training/require.h"

namespace samples {

/// Where and in which precision a model trains. None of it changes the result, apart from rounding.
struct Layout {
  std::string strategy;
  std::string backend;
  std::string device;
  std::string precision = "fp32";
  bool tf32 = false;
  std::int64_t ranks = 0;
  std::int64_t threads = 0;
  double timeout = 600;

  void add_to(CommandLine& flags);

  /// Runs `body` on every rank, and returns an exit status.
  int run(const std::function<void(sg::dist::ProcessGroup&)>& body) const;

  /// The dtype of matrix products.
  sg::DType dtype() const;
  sg::Device device_for(const sg::dist::ProcessGroup& world) const;
  std::string strategy_for(const sg::dist::ProcessGroup& world) const;
  std::string describe(const sg::dist::ProcessGroup& world) const;

  template <class Model>
  sg::dist::Parallel<Model> distribute(sg::nn::Handle<Model> model,
                                       const sg::dist::ProcessGroup& world) const {
    model->to(device_for(world));
    const std::string chosen = strategy_for(world);
    if (chosen == "ddp") return sg::dist::DDP(model, world);
    if (chosen == "fsdp")
      return sg::dist::FSDP(model, world, {.mixed_precision = {.param_dtype = dtype()}});
    return sg::dist::Parallel(model);
  }
};

}  // namespace samples
