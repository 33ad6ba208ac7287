#include "training/layout.h"

namespace samples {

void Layout::add_to(CommandLine& flags) {
  flags.section("Layout");
  flags.choice("--strategy", strategy, "By default single on one rank, else ddp",
               {"single", "ddp", "fsdp"});
  flags.integer("--ranks", ranks, "Ranks as threads of this process; under mpirun, mpirun decides",
                1, 1024);
  flags.choice("--backend", backend, "Detected by default", {"threads", "mpi", "nccl"});
  flags.choice("--device", device, "By default cuda if every rank has a card of its own",
               {"cpu", "cuda"});
  flags.integer("--threads", threads, "Per rank; by default a fair share of the cores", 1, 1024);
  flags.choice("--precision", precision, "Of matrix products; master weights stay fp32",
               {"fp32", "bf16", "fp16"});
  flags.toggle("--tf32", tf32, "Let fp32 products on a GPU round their operands to TF32");
  flags.real("--timeout", timeout, "Seconds that a collective waits for a rank", 1e-3);
}

int Layout::run(const std::function<void(sg::dist::ProcessGroup&)>& body) const {
  sg::dist::RunOptions options{.ranks = static_cast<int>(ranks),
                               .threads = static_cast<int>(threads),
                               .timeout_seconds = timeout};
  if (backend == "threads") options.backend = sg::dist::Backend::threads;
  if (backend == "mpi") options.backend = sg::dist::Backend::mpi;
  if (backend == "nccl") options.backend = sg::dist::Backend::nccl;
  return sg::dist::run(
      [&](sg::dist::ProcessGroup& world) {
        const sg::Device chosen = device_for(world);
        const bool on_gpu = chosen.type == sg::DeviceType::cuda;
        require(on_gpu || (backend != "nccl" && !tf32), "{} needs --device cuda",
                tf32 ? "--tf32" : "--backend nccl");
        if (on_gpu) sg::cuda::synchronize(chosen);  // throws the reason if there is none
        sg::cuda::set_allow_tf32(tf32);
        body(world);
      },
      options);
}

sg::Device Layout::device_for(const sg::dist::ProcessGroup& world) const {
  if (device == "cpu") return sg::cpu;
  const int cards = sg::cuda::device_count();
  if (device.empty() && backend != "nccl" && cards < world.local_size()) return sg::cpu;
  return sg::cuda::device(world.local_rank() % std::max(cards, 1));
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
  const sg::Device chosen = device_for(world);
  const std::string hardware =
      chosen == sg::cpu
          ? fmt::format("cpu with {} per rank ({})", counted(sg::get_num_threads(), "thread"),
                        sg::cpu_capability())
          : fmt::format("cuda ({})", sg::cuda::get_device_name(chosen));
  return fmt::format("{} on {} ({}), {}, {}", strategy_for(world), counted(world.size(), "rank"),
                     world.backend(chosen), hardware, tf32 ? precision + " with TF32" : precision);
}

}  // namespace samples
