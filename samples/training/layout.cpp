#include "training/layout.h"

namespace samples {

void Layout::add_to(CommandLine& flags) {
  flags.section("Layout");
  flags.choice("--strategy", strategy, "By default single on one rank, else ddp",
               {"single", "ddp", "fsdp"});
  flags.integer("--ranks", ranks, "Ranks as threads of this process; under mpirun, mpirun decides",
                1, 1024);
  flags.choice("--backend", backend, "Detected by default", {"threads", "mpi"});
  flags.choice("--device", device, "Where tensors live", {"cpu"});
  flags.integer("--threads", threads, "Per rank; by default a fair share of the cores", 1, 1024);
  flags.choice("--precision", precision, "Of matrix products; master weights stay fp32",
               {"fp32", "bf16", "fp16"});
  flags.real("--timeout", timeout, "Seconds that a collective waits for a rank", 1e-3);
}

int Layout::run(const std::function<void(sg::dist::ProcessGroup&)>& body) const {
  sg::dist::RunOptions options{.ranks = static_cast<int>(ranks),
                               .threads = static_cast<int>(threads),
                               .timeout_seconds = timeout};
  if (!backend.empty())
    options.backend = backend == "mpi" ? sg::dist::Backend::mpi : sg::dist::Backend::threads;
  return sg::dist::run(body, options);
}

sg::DType Layout::dtype() const {
  if (precision == "fp32") return sg::float32;
  return precision == "bf16" ? sg::bfloat16 : sg::float16;
}

std::string Layout::strategy_for(const sg::dist::ProcessGroup& world) const {
  require(strategy != "single" || world.size() == 1,
          "--strategy single needs one rank, but there are {}", world.size());
  if (!strategy.empty()) return strategy;
  return world.size() == 1 ? "single" : "ddp";
}

std::string Layout::describe(const sg::dist::ProcessGroup& world) const {
  const auto counted = [](int count, const char* noun) {
    return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
  };
  return fmt::format("{} on {} ({}), {} with {} per rank ({}), {}", strategy_for(world),
                     counted(world.size(), "rank"), world.backend(), device,
                     counted(sg::get_num_threads(), "thread"), sg::cpu_capability(), precision);
}

}  // namespace samples
