#include "shardgrad/distributed/training/exact.h"

#include <zlib.h>

#include <array>
#include <fstream>

#include "shardgrad/autograd/ops/creation.h"
#include "shardgrad/autograd/tensor_impl.h"
#include "shardgrad/distributed/strategies/replicas.h"
#include "shardgrad/kernels/same_bits.h"
#include "shardgrad/nn/cross_sample.h"

namespace shardgrad::detail {
namespace {

/// A checksum of the running program's file, which holds the user's model as well as the library.
const std::string& build_checksum() {
  static const std::string checksum = [] {
    std::ifstream program("/proc/self/exe", std::ios::binary);
    uLong sum = 0;
    for (std::array<char, 1 << 16> block{}; program;) {
      program.read(block.data(), block.size());
      sum = crc32_z(sum, reinterpret_cast<const Bytef*>(block.data()), program.gcount());
    }
    return fmt::format("{:08x}", sum);
  }();
  return checksum;
}

std::uint64_t version_of(const Tensor& buffer) { return local_value(buffer).storage().version(); }

}  // namespace

void check_ranks_are_alike(const dist::ProcessGroup& world, Device device) {
  // The ranks compare a collective's label, so a difference throws an error that quotes both.
  world
      .barrier_async(
          fmt::format("--exact with build {} on {}", build_checksum(), kernels::kind_of(device)))
      .wait();
}

void refuse_batch_statistics(nn::Module& model) {
  for (nn::CrossSampleModule* module : nn::cross_sample_modules(model)) {
    module->connect([path = module->path()](const Tensor& /*sum*/, const std::string& /*label*/) {
      fail(
          "--exact cannot train BatchNorm ('{}'): its statistics depend on which microbatches run "
          "together; use GroupNorm or LayerNorm, or keep it in eval mode",
          path);
    });
  }
}

BufferWatch::BufferWatch(const nn::Module& model) : model_(model) {
  for (const auto& [name, buffer] : held_here(model.named_buffers()))
    seen_[name] = {buffer, version_of(buffer)};
}

void BufferWatch::check_unchanged() const {
  for (const auto& [name, buffer] : held_here(model_.named_buffers())) {
    const auto before = seen_.find(name);
    check(before != seen_.end() && before->second.first.is_same(buffer) &&
              before->second.second == version_of(buffer),
          "--exact: the model changed its buffer '{}' during a step, so that would depend on which "
          "microbatches a rank gets; update it between steps instead",
          name);
  }
}

ExactRecord::ExactRecord(const training::DistributedModel& model) {
  const training::Layout& layout = model.layout();
  if (!layout.exact) return;
  // The host's update may round differently from the card's.
  const bool updates_on_host = layout.offload && model.device().type == DeviceType::cuda;
  own_ = {{"build", build_checksum()},
          {"processor", kernels::kind_of(model.device())},
          {"--tp", std::to_string(layout.tp)},
          {"--cp", std::to_string(layout.cp)},
          {"--sequence-parallel", layout.sequence_parallel ? "on" : "off"},
          {"--offload", updates_on_host ? "to a " + kernels::kind_of(cpu) : "off"},
          {"--microbatch", std::to_string(layout.microbatch)},
          {"--precision", layout.precision + (layout.tf32 ? " with TF32" : "")}};
}

StateDict ExactRecord::state_dict() const {
  StateDict state;
  for (const auto& [name, text] : own_)
    state[name] = from_data(std::vector<std::uint8_t>(text.begin(), text.end()));
  return state;
}

void ExactRecord::load_state_dict(const StateDict& state) {
  for (const auto& [name, tensor] : state) {
    const std::vector<std::uint8_t> letters = tensor.to_vector<std::uint8_t>();
    saved_[name].assign(letters.begin(), letters.end());
  }
}

std::vector<std::string> ExactRecord::differences() const {
  if (own_.empty() && saved_.empty()) return {};
  if (saved_.empty())
    return {"the checkpoint was made without --exact, so its weights depend on its run's layout"};
  if (own_.empty())
    return {"the checkpoint was made with --exact, and this run goes on without it"};
  std::vector<std::string> found;
  for (const auto& [name, saved] : saved_) {
    if (!own_.contains(name) || own_.at(name) == saved) continue;
    found.push_back(
        fmt::format("--exact: the checkpoint's {} is {} and this run's is {}, so the bits from "
                    "here on may differ from those of an unbroken run",
                    name, saved, own_.at(name)));
  }
  return found;
}

}  // namespace shardgrad::detail
