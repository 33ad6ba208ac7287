#include <fmt/format.h>
#include <shardgrad/shardgrad.h>
#include <unistd.h>

#include <fstream>

#include "commands.h"
#include "training/require.h"

namespace tools {
namespace {

std::string cpu_name() {
  std::ifstream facts("/proc/cpuinfo");
  for (std::string line; std::getline(facts, line);) {
    if (line.starts_with("model name") && line.find(": ") != std::string::npos)
      return line.substr(line.find(": ") + 2);
  }
  return "unknown";
}

double gibibytes(std::int64_t bytes) { return static_cast<double>(bytes) / 0x1p30; }

void describe_machine() {
  fmt::print("shardgrad {}\nback ends: {}\nvector ISA: {}\n", SHARDGRAD_VERSION,
             fmt::join(sg::dist::available_backends(), ", "), sg::cpu_capability());
  fmt::print("cpu: {}, {:.1f} GiB\n", cpu_name(),
             gibibytes(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE)));
  for (int index = 0; index < sg::cuda::device_count(); ++index) {
    const sg::Device card = sg::cuda::device(index);
    fmt::print("cuda:{}: {}, {:.1f} GiB\n", index, sg::cuda::get_device_name(card),
               gibibytes(sg::cuda::get_device_memory(card)));
  }
  if (!sg::cuda::is_available()) fmt::print("cuda: no device\n");
}

void test_connections(const sg::dist::ProcessGroup& world) {
  std::vector<sg::Device> devices{sg::cpu};
  if (const auto card = sg::dist::own_card(world)) devices.push_back(*card);
  for (const sg::Device device : devices) {
    const sg::Tensor sum = sg::tensor(world.rank() + 1, {.device = device});
    world.all_reduce(sum);
    const int expected = world.size() * (world.size() + 1) / 2;
    samples::require(sum.item() == expected, "the all-reduce self-test gave {}, not {}", sum.item(),
                     expected);
    fmt::print("rank {}, local rank {}, world size {}, threads {}: all-reduce over {} ok\n",
               world.rank(), world.local_rank(), world.size(), sg::get_num_threads(),
               world.backend(device));
  }
}

}  // namespace

int info_command(int argc, char** argv) {
  double timeout = 60;
  sg::training::CommandLine flags(
      "Shows what this build and this machine have. Under a launcher it also tests the "
      "connections.",
      "  shardgrad info\n  shardgrad run --nproc_per_node=2 shardgrad info\n");
  flags.real("--timeout", timeout, "Seconds to wait for the other ranks", 1e-3);
  if (const auto status = flags.parse(argc, argv)) return *status;
  return sg::dist::run(
      [](const sg::dist::ProcessGroup& world) {
        if (world.rank() == 0) describe_machine();
        std::fflush(stdout);
        if (world.size() > 1 || world.backend() != "threads") test_connections(world);
      },
      {.timeout_seconds = timeout});
}

}  // namespace tools
