#include "shardgrad/distributed/training/layout.h"

#include <cmath>
#include <cstdio>

#include "shardgrad/core/check.h"
#include "shardgrad/core/cuda.h"
#include "shardgrad/distributed/launching/cards.h"
#include "shardgrad/distributed/launching/run.h"
#include "shardgrad/distributed/training/choices.h"
#include "shardgrad/kernels/same_bits.h"
#include "shardgrad/kernels/threads.h"

namespace shardgrad::training {

using detail::check;

namespace {

void check_choice(const char* field, const std::string& value,
                  const std::vector<std::string>& allowed) {
  if (value.empty() || std::ranges::count(allowed, value) > 0) return;
  std::string list;
  for (const std::string& choice : allowed) list += (list.empty() ? "" : ", ") + choice;
  detail::fail("Layout: {} must be one of {}, got '{}'", field, list, value);
}

/// The flags refuse all of this too, but a program may fill the struct itself.
void check_fields(const Layout& layout) {
  check_choice("strategy", layout.strategy, detail::choices::strategy);
  check_choice("schedule", layout.schedule, detail::choices::schedule);
  check_choice("precision", layout.precision, detail::choices::precision);
  check_choice("device", layout.device, detail::choices::device);
  check_choice("backend", layout.backend, detail::choices::backend);
  for (const auto& [field, value, least] : {std::tuple("ranks", layout.ranks, 0),
                                            {"shard_size", layout.shard_size, 0},
                                            {"tp", layout.tp, 1},
                                            {"pp", layout.pp, 1},
                                            {"cp", layout.cp, 1},
                                            {"accumulate", layout.accumulate, 1},
                                            {"microbatch", layout.microbatch, 0},
                                            {"threads", layout.threads, 0}}) {
    check(value >= least && value <= 1 << 30, "Layout: {} must be from {} to 2^30, got {}", field,
          least, value);
  }
  check(!layout.sequence_parallel || layout.tp > 1, "--sequence-parallel needs --tp");
  check(layout.cp == 1 || layout.strategy != "dp",
        "--cp cannot be combined with --strategy dp, which is one rank; use ddp");
  check(!layout.exact || layout.microbatch > 0,
        "--exact needs --microbatch M, the number of samples that are computed together");
  check(layout.exact || layout.microbatch == 0,
        "--microbatch needs --exact; without that, --accumulate divides a batch");
  check(!layout.exact || layout.strategy != "dp",
        "--exact cannot be combined with --strategy dp, which divides each microbatch among its "
        "replicas; use ddp");
}

dist::Backend backend_named(const std::string& name) {
  if (name == "threads") return dist::Backend::threads;
  if (name == "mpi") return dist::Backend::mpi;
  if (name == "gloo") return dist::Backend::gloo;
  if (name == "mpi+nccl") return dist::Backend::mpi_nccl;
  if (name == "gloo+nccl") return dist::Backend::gloo_nccl;
  return name == "nccl" ? dist::Backend::nccl : dist::Backend::detect;
}

void warn_of_idle_cards() {
  const std::optional<detail::CardChoice>& choice = detail::CardChoice::current();
  const int cards = choice ? choice->in_job : cuda::device_count();
  if (cards == 0) return;
  fmt::print(stderr,
             "warning: running on the CPU, because not every rank has a card of its own: the job "
             "sees {}. Choose with --device\n",
             cards);
}

}  // namespace

int Layout::run(const std::function<void(dist::ProcessGroup&)>& body) const {
  return dist::run(
      [&](dist::ProcessGroup& world) {
        check_fields(*this);
        const Device chosen = device_for(world);
        const bool on_gpu = chosen.type == DeviceType::cuda;
        check(on_gpu || (!backend.ends_with("nccl") && !tf32), "{} needs --device cuda",
              tf32 ? "--tf32" : "--backend " + backend);
        if (!on_gpu && device.empty() && world.rank() == 0) warn_of_idle_cards();
        if (on_gpu) cuda::synchronize(chosen);  // throws the reason if there is no card
        cuda::set_allow_tf32(tf32);
        if (link_speed > 0 || link_latency > 0)
          world.configure(
              {.simulated_link = dist::Link{link_latency, link_speed > 0 ? link_speed : INFINITY}});
        const auto same_bits = exact ? kernels::ask_for_same_bits() : nullptr;
        body(world);
        world.barrier();  // times out on a stalled rank, where the job's end would wait for ever
      },
      {.ranks = strategy == "dp" ? 1 : static_cast<int>(ranks),
       .backend = backend_named(backend),
       .threads = static_cast<int>(threads),
       .timeout_seconds = timeout});
}

DType Layout::dtype() const {
  if (precision == "bf16") return bfloat16;
  return precision == "fp16" ? float16 : float32;
}

std::vector<Device> Layout::devices_for(const dist::ProcessGroup& world) const {
  const int replicas = strategy == "dp" ? std::max(static_cast<int>(ranks), 1) : 1;
  const int cards = device == "cpu" ? 0 : cuda::device_count();
  const std::optional<Device> own = cards >= replicas ? dist::own_card(world) : std::nullopt;
  const bool on_gpu = device == "cuda" || (device.empty() && (backend.ends_with("nccl") || own));
  const int first = own ? own->index : world.local_rank();
  std::vector<Device> devices;
  devices.reserve(replicas);
  for (int i = 0; i < replicas; ++i)
    devices.push_back(on_gpu ? cuda::device((first + i) % std::max(cards, 1)) : Device{.index = i});
  return devices;
}

std::string Layout::strategy_for(const dist::ProcessGroup& world) const {
  check_fields(*this);
  check(strategy != "dp" || (world.size() == 1 && tp * pp == 1),
        "--strategy dp is one process with --ranks replicas, and takes no launcher, --tp or --pp");
  check(world.size() % (tp * pp) == 0, "--tp {} times --pp {} does not divide the {} ranks", tp, pp,
        world.size());
  check(world.size() / (tp * pp) % cp == 0, "--cp {}{} does not divide the {} ranks", cp,
        tp * pp > 1 ? fmt::format(" times --tp {} times --pp {}", tp, pp) : "", world.size());
  const std::int64_t copies = world.size() / (tp * pp * cp);
  check(strategy != "single" || copies == 1, "--strategy single needs one rank, but there are {}",
        copies);
  check((strategy == "hsdp") == (shard_size > 0), "--strategy hsdp and --shard-size go together");
  if (!strategy.empty()) return strategy;
  return copies == 1 ? "single" : "ddp";
}

std::string Layout::describe(const dist::ProcessGroup& world) const {
  const auto counted = [](int count, const char* noun) {
    return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
  };
  const Device chosen = device_for(world);
  const std::string hardware =
      chosen == cpu ? fmt::format("cpu with {} per rank ({})", counted(get_num_threads(), "thread"),
                                  cpu_capability())
                    : fmt::format("cuda ({})", cuda::get_device_name(chosen));
  std::string name = strategy_for(world);
  if (tp * pp > 1) name += fmt::format(" with tp {} and pp {}", tp, pp);
  if (sequence_parallel) name += ", sequence parallel";
  if (cp > 1) name += fmt::format("{} cp {}", tp * pp > 1 ? "," : " with", cp);
  if (offload && chosen != cpu) name += ", offloaded";
  const std::string workers = strategy == "dp"
                                  ? counted(static_cast<int>(devices_for(world).size()), "replica")
                                  : counted(world.size(), "rank");
  return fmt::format("{} on {} ({}), {}, {}{}", name, workers, world.backend(chosen), hardware,
                     tf32 ? precision + " with TF32" : precision,
                     exact ? fmt::format(", exact in microbatches of {}", microbatch) : "");
}

}  // namespace shardgrad::training
