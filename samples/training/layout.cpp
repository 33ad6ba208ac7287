#include "training/layout.h"

#include <cmath>

namespace samples {

void Layout::add_to(CommandLine& flags) {
  flags.section("Layout");
  flags.choice("--strategy", strategy, "By default single on one rank, else ddp",
               {"single", "dp", "ddp", "zero1", "zero2", "fsdp", "hsdp"});
  flags.integer("--ranks", ranks,
                "Ranks, or replicas of dp, as threads of this process; a launcher overrides it", 1,
                1024);
  flags.integer("--shard-size", shard_size,
                "With hsdp, the ranks that share one copy of the model");
  flags.integer("--tp", tp, "Ranks that split each layer", 1, 1024);
  flags.integer("--pp", pp, "Pipeline stages; --accumulate sets the microbatches", 1, 1024);
  flags.choice("--schedule", schedule, "Of the pipeline", {"1f1b", "gpipe"});
  flags.real("--bucket-mb", bucket_mb, "The size of ddp's buckets, in MiB");
  flags.choice("--backend", backend, "Detected by default", {"threads", "mpi", "gloo", "nccl"});
  flags.choice("--device", device, "By default cuda if every rank has a card of its own",
               {"cpu", "cuda"});
  flags.integer("--threads", threads, "Per rank; by default a fair share of the cores", 1, 1024);
  flags.choice("--precision", precision, "Of matrix products; master weights stay fp32",
               {"fp32", "bf16", "fp16"});
  flags.real("--link-speed", link_speed, "Simulate a network with this many bytes per second", 1);
  flags.real("--link-latency", link_latency, "And with this latency, in seconds", 0, 1e3);
  flags.toggle("--tf32", tf32, "Let fp32 products on a GPU round their operands to TF32");
  flags.real("--timeout", timeout, "Seconds that a collective waits for a rank", 1e-3);
}

int Layout::run(const std::function<void(sg::dist::ProcessGroup&)>& body) const {
  sg::dist::RunOptions options{.ranks = strategy == "dp" ? 1 : static_cast<int>(ranks),
                               .threads = static_cast<int>(threads),
                               .timeout_seconds = timeout};
  if (backend == "threads") options.backend = sg::dist::Backend::threads;
  if (backend == "mpi") options.backend = sg::dist::Backend::mpi;
  if (backend == "gloo") options.backend = sg::dist::Backend::gloo;
  if (backend == "nccl") options.backend = sg::dist::Backend::nccl;
  return sg::dist::run(
      [&](sg::dist::ProcessGroup& world) {
        const sg::Device chosen = device_for(world);
        const bool on_gpu = chosen.type == sg::DeviceType::cuda;
        require(on_gpu || (backend != "nccl" && !tf32), "{} needs --device cuda",
                tf32 ? "--tf32" : "--backend nccl");
        if (on_gpu) sg::cuda::synchronize(chosen);  // throws the reason if there is none
        sg::cuda::set_allow_tf32(tf32);
        if (link_speed > 0 || link_latency > 0)
          world.configure({.simulated_link = sg::dist::Link{
                               link_latency, link_speed > 0 ? link_speed : INFINITY}});
        body(world);
        world.barrier();  // leaving would wait for a stalled rank without a limit
      },
      options);
}

std::vector<sg::Device> Layout::devices_for(const sg::dist::ProcessGroup& world) const {
  const int replicas = strategy == "dp" ? std::max(static_cast<int>(ranks), 1) : 1;
  const int cards = device == "cpu" ? 0 : sg::cuda::device_count();
  const bool on_gpu =
      device == "cuda" ||
      (device.empty() && (backend == "nccl" || cards >= world.local_size() * replicas));
  std::vector<sg::Device> devices;
  devices.reserve(replicas);
  for (int i = 0; i < replicas; ++i)
    devices.push_back(on_gpu ? sg::cuda::device((world.local_rank() + i) % std::max(cards, 1))
                             : sg::Device{.index = i});
  return devices;
}

sg::dist::Mesh Layout::mesh_for(const sg::dist::ProcessGroup& world) const {
  return {world, {{"pp", static_cast<int>(pp)}, {"dp", -1}, {"tp", static_cast<int>(tp)}}};
}

sg::dist::FSDPOptions Layout::sharding() const {
  using enum sg::dist::ShardingStrategy;
  // ZeRO-1 and ZeRO-2 keep the weights whole, so a 16-bit copy would only add to them.
  return {.mixed_precision = {.param_dtype = strategy.starts_with("zero") ? sg::float32 : dtype()},
          .sharding_strategy = strategy == "zero1"   ? zero1
                               : strategy == "zero2" ? zero2
                                                     : full,
          .shard_size = static_cast<int>(shard_size)};
}

sg::DType Layout::dtype() const {
  if (precision == "fp32") return sg::float32;
  return precision == "bf16" ? sg::bfloat16 : sg::float16;
}

std::string Layout::strategy_for(const sg::dist::ProcessGroup& world) const {
  require(
      strategy != "dp" || (world.size() == 1 && tp * pp == 1),
      "--strategy dp is one process with --ranks replicas, and takes no launcher, --tp or --pp");
  require(world.size() % (tp * pp) == 0, "--tp {} times --pp {} does not divide the {} ranks", tp,
          pp, world.size());
  const std::int64_t copies = world.size() / (tp * pp);
  require(strategy != "single" || copies == 1, "--strategy single needs one rank, but there are {}",
          copies);
  require((strategy == "hsdp") == (shard_size > 0), "--strategy hsdp and --shard-size go together");
  if (!strategy.empty()) return strategy;
  return copies == 1 ? "single" : "ddp";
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
  std::string name = strategy_for(world);
  if (tp * pp > 1) name += fmt::format(" with tp {} and pp {}", tp, pp);
  const std::string workers = strategy == "dp"
                                  ? counted(static_cast<int>(devices_for(world).size()), "replica")
                                  : counted(world.size(), "rank");
  return fmt::format("{} on {} ({}), {}, {}", name, workers, world.backend(chosen), hardware,
                     tf32 ? precision + " with TF32" : precision);
}

}  // namespace samples
