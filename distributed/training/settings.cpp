#include "shardgrad/distributed/training/settings.h"

#include <csignal>
#include <limits>

#include "shardgrad/autograd/ops/random.h"
#include "shardgrad/core/scoped.h"
#include "shardgrad/distributed/training/choices.h"
#include "shardgrad/distributed/training/command_line.h"
#include "shardgrad/distributed/training/stop_signals.h"

namespace shardgrad::training {

int Settings::run(const std::function<void(dist::ProcessGroup&)>& body) const {
  std::signal(SIGXFSZ, SIG_IGN);  // a file over its limit is then an error, like a full disk
  return layout.run([&](dist::ProcessGroup& world) {
    std::optional<StopSignals> signals;
    if (defers_signals()) signals.emplace();
    manual_seed(seed);
    body(world);
  });
}

void CommandLine::add(Layout& layout) {
  namespace choices = detail::choices;
  layout_ = &layout;
  const detail::Scoped<std::string> heading(section_, "Layout");
  choice("--strategy", layout.strategy, "By default single on one rank, else ddp",
         choices::strategy);
  integer("--ranks", layout.ranks,
          "Ranks, or replicas of dp, as threads of this process; a launcher overrides it", 1, 1024);
  integer("--shard-size", layout.shard_size,
          "With hsdp, the ranks that share one copy of the model");
  integer("--tp", layout.tp, "Ranks that split each layer", 1, 1024);
  integer("--pp", layout.pp, "Pipeline stages; --accumulate sets the microbatches", 1, 1024);
  integer("--cp", layout.cp, "Ranks that split each sequence", 1, 1024);
  toggle("--sequence-parallel", layout.sequence_parallel,
         "With --tp, also split the positions of norms, dropout and residuals");
  toggle("--offload", layout.offload, "Keep the optimizer's state on the host, and update there");
  choice("--schedule", layout.schedule, "Of the pipeline", choices::schedule);
  real("--bucket-mb", layout.bucket_mb, "The size of ddp's buckets, in MiB");
  toggle("--exact", layout.exact, "The same bits on any layout; it needs --microbatch");
  integer("--microbatch", layout.microbatch,
          "With --exact, the consecutive samples that are computed together");
  choice("--backend", layout.backend, "Detected by default", choices::backend);
  choice("--device", layout.device, "By default cuda if every rank has a card of its own",
         choices::device);
  integer("--threads", layout.threads, "Per rank; by default a fair share of the cores", 1, 1024);
  choice("--precision", layout.precision, "Of matrix products; master weights stay fp32",
         choices::precision);
  real("--link-speed", layout.link_speed, "Simulate a network with this many bytes per second", 1);
  real("--link-latency", layout.link_latency, "And with this latency, in seconds", 0, 1e3);
  toggle("--tf32", layout.tf32, "Let fp32 products on a GPU round their operands to TF32");
  real("--timeout", layout.timeout, "Seconds that a collective waits for a rank", 1e-3);
}

void CommandLine::add(Settings& settings) {
  const detail::Scoped<std::string> heading(section_, "Training");
  integer("--batch", settings.batch, "Samples per step, over all ranks and microbatches");
  integer("--accumulate", settings.layout.accumulate,
          "Split each rank's share into this many microbatches");
  toggle("--recompute", settings.recompute, "Gradient checkpointing per block");
  choice("--recompute-policy", settings.recompute_policy,
         "With --recompute; selective keeps what the products made", {"full", "selective"});
  integer("--seed", settings.seed, "Of the weights, the order of the data and dropout", 0,
          std::numeric_limits<std::int64_t>::max());
  integer("--eval-every", settings.eval_every,
          "Validate after every so many steps; with --save, keep the best checkpoint too");
  text("--log", settings.log, "Write a line of JSON per step");
  text("--trace", settings.trace,
       "Write a Chrome trace of all ranks, for Perfetto and shardgrad report");
  integer("--workers", settings.workers, "Threads per rank that fetch batches ahead", 0, 1024);
  toggle("--balance", settings.balance, "Give faster ranks more of each batch");
  add(settings.layout);

  section("Checkpoints");
  text("--save", settings.save, "Save into this folder at the end, and on SIGTERM or Ctrl-C");
  integer("--save-every", settings.save_every, "And after every so many steps");
  integer("--keep", settings.keep, "Checkpoints of this run to keep; 0 for all", 0);
  toggle("--compress", settings.compress, "Store them losslessly with zstd");
  text("--resume", settings.resume,
       "Continue from the newest whole checkpoint in this folder, if any");
  integer("--stop-after", settings.stop_after,
          "Save and stop after this step; the schedule is unchanged");
  real("--time-limit", settings.time_limit,
       "Save and stop before the program has run for this many seconds", 1e-3);
  integer("--stop-status", settings.stop_status,
          "Exit with this status if a signal or --time-limit stopped the run", 0, 255);
  toggle("--sync-save", settings.sync_save,
         "Wait for each save, instead of writing a copy in the background");
}

}  // namespace shardgrad::training
