#include "shardgrad/distributed/training/memory_check.h"

#include <sys/sysinfo.h>

#include <fstream>

#include "shardgrad/core/check.h"
#include "shardgrad/core/cuda.h"
#include "shardgrad/distributed/training/records.h"
#include "shardgrad/optim/adam.h"
#include "shardgrad/optim/muon.h"

namespace shardgrad::detail {
namespace {

/// Memory and swap, or less where a container or a scheduler has set a limit.
double host_memory() {
  struct sysinfo machine{};
  sysinfo(&machine);
  double memory = static_cast<double>(machine.totalram) * machine.mem_unit;
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const bool version_one = line.find(":memory:") != std::string::npos;
    if (!version_one && !line.starts_with("0::")) continue;
    std::filesystem::path group = version_one ? "/sys/fs/cgroup/memory" : "/sys/fs/cgroup";
    for (const auto& level : std::filesystem::path(line.substr(line.rfind(":/") + 1))) {
      group /= level.relative_path();
      std::ifstream file(group / (version_one ? "memory.limit_in_bytes" : "memory.max"));
      if (double limit = 0; file >> limit) memory = std::min(memory, limit);
    }
  }
  return memory + static_cast<double>(machine.totalswap) * machine.mem_unit;
}

/// The bytes of one whole copy of a model's weights, gradients and optimizer moments.
struct StateBytes {
  explicit StateBytes(const nn::Module& model, const optim::Optimizer* optimizer = nullptr) {
    const auto bytes = [](const Tensor& parameter) {
      return static_cast<double>(parameter.full_shape().numel() * element_size(parameter.dtype()));
    };
    for (const Tensor& parameter : model.parameters()) weights += bytes(parameter);
    if (optimizer == nullptr) return;
    for (const Tensor& parameter : optimizer->parameters())
      gradients += parameter.requires_grad() ? bytes(parameter) : 0;
    if (dynamic_cast<const optim::Adam*>(optimizer) != nullptr) moments = 2 * gradients;
    // Muon keeps one moment for a matrix and two for other parameters, so one is the lower bound.
    if (dynamic_cast<const optim::Muon*>(optimizer) != nullptr) moments = gradients;
  }

  /// What all ranks hold together.
  double in_job(const training::Layout& layout, const dist::ProcessGroup& world) const {
    const std::string strategy = layout.strategy_for(world);
    const double copies =
        static_cast<double>(world.size()) / static_cast<double>(layout.tp * layout.pp);
    if (strategy == "fsdp") return weights + gradients + moments;
    if (strategy == "zero2" || (strategy == "zero1" && layout.exact))
      return copies * weights + gradients + moments;
    if (strategy == "zero1") return copies * (weights + gradients) + moments;
    return copies * (weights + gradients + moments) /
           static_cast<double>(std::max<std::int64_t>(layout.shard_size, 1));
  }

  double weights = 0;
  double gradients = 0;
  double moments = 0;
};

/// `bytes` are the whole job's, and are spread evenly over its ranks and replicas.
void check_fits(double bytes, Device device, const training::Layout& layout,
                const dist::ProcessGroup& world, const std::string& what, const char* advice) {
  const bool on_gpu = device.type == DeviceType::cuda;
  const double share =
      on_gpu ? 1 / static_cast<double>(layout.devices_for(world).size()) : world.local_size();
  const double needed = bytes / world.size() * share;
  const double there =
      on_gpu ? static_cast<double>(cuda::get_device_memory(device)) : host_memory();
  check(needed <= there, "{} needs at least {:.1f} GB of memory, but {} has {:.1f} GB; {}", what,
        needed / 1e9, on_gpu ? "a card" : "this machine", there / 1e9, advice);
}

std::string the_model(const training::Layout& layout) {
  return layout.sizes.empty() ? "the model" : fmt::format("with {}, the model", layout.sizes);
}

constexpr const char* shrink_the_model =
    "make it smaller, or spread it over more machines or cards with --strategy fsdp";

}  // namespace

void check_weights_fit(const nn::Module& model, const training::Layout& layout,
                       const dist::ProcessGroup& world) {
  check_fits(StateBytes(model).in_job(layout, world), layout.device_for(world), layout, world,
             the_model(layout), shrink_the_model);
}

void check_step_fits(const training::DistributedModel& model, const optim::Optimizer& optimizer,
                     const training::Settings& settings, const training::Task& task) {
  const training::Layout& layout = model.layout();
  const dist::ProcessGroup& world = model.world();
  const bool trains = task.steps != 0 && task.epochs != 0;
  StateBytes parts(model.module(), trains ? &optimizer : nullptr);
  if (layout.offload && model.device().type == DeviceType::cuda) {
    // Beside the moments, the host has a copy of the trained weights and one of their gradients.
    check_fits(2 * parts.gradients + parts.moments, cpu, layout, world,
               "with --offload, the optimizer",
               "spread it over more machines with --strategy fsdp");
    parts.moments = 0;
  }
  const double state = parts.in_job(layout, world);
  check_fits(state, model.device(), layout, world, the_model(layout), shrink_the_model);
  if (!trains) return;

  const std::string batch = fmt::format("a step with --batch {}", settings.batch);
  const auto samples = static_cast<double>(
      task.endless ? settings.batch : std::min(settings.batch, task.data.size()));
  // Fetching a sample may be slow, and only a large batch is worth asking about.
  if (samples > 4096) {
    double sample_bytes = sizeof(std::int64_t);  // its index
    for (const Tensor& tensor : peek(task.data, {0}))
      sample_bytes += static_cast<double>(tensor.numel() * element_size(tensor.dtype()));
    check_fits(samples * sample_bytes, cpu, layout, world, batch, "lower it");
  }
  const double at_once = layout.exact ? std::min(samples, static_cast<double>(layout.microbatch)) *
                                            model.data_group().size()
                                      : samples / static_cast<double>(layout.accumulate);
  check_fits(state + at_once * task.activation_bytes, model.device(), layout, world, batch,
             layout.exact ? "lower --microbatch, or pass --recompute"
                          : "lower it, raise --accumulate, or pass --recompute");
}

std::int64_t least_checkpoint_bytes(const nn::Module& model, const optim::Optimizer& optimizer) {
  const StateBytes state(model, &optimizer);
  return static_cast<std::int64_t>(state.weights + state.moments);
}

}  // namespace shardgrad::detail
