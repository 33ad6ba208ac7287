#include "shardgrad/distributed/training/records.h"

#include <zlib.h>

#include "shardgrad/autograd/ops/creation.h"
#include "shardgrad/autograd/tensor_impl.h"
#include "shardgrad/core/random.h"
#include "shardgrad/core/scoped.h"

namespace shardgrad::detail {

StateDict ValidationRecord::state_dict() const {
  StateDict state;
  if (last_step > 0) state["step"] = tensor(last_step);
  if (best) state["best." + best_by] = tensor(*best, {.dtype = float64});
  return state;
}

void ValidationRecord::load_state_dict(const StateDict& state) {
  if (state.contains("step")) last_step = state.at("step").item<std::int64_t>();
  if (state.contains("best." + best_by)) best = state.at("best." + best_by).item();
}

void DataRecord::measure(const training::Task& task) {
  constexpr std::int64_t most_samples = 256;
  constexpr std::int64_t most_bytes = 32 << 20;
  uLong sum = 0;
  std::int64_t seen = 0;
  const auto add = [&](std::span<const std::byte> bytes) {
    sum = crc32_z(sum, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
    seen += std::ssize(bytes);
  };
  if (!task.shuffle) add(std::as_bytes(std::span("in order")));
  if (!task.data_id.empty()) add(std::as_bytes(std::span(task.data_id)));
  const std::int64_t samples = task.data_id.empty() ? std::min(most_samples, task.data.size()) : 0;
  for (std::int64_t i = 0; i < samples && seen < most_bytes; ++i) {
    for (const Tensor& values : peek(task.data, {task.data.size() / samples * i})) {
      if (values.numel() > 0) add(kernels::contiguous(array_of(values.detach().to(cpu))).bytes());
    }
  }
  checksum = static_cast<std::int64_t>(sum);
}

StateDict DataRecord::state_dict() const {
  return checksum ? StateDict{{"checksum", tensor(*checksum)}} : StateDict();
}

void DataRecord::load_state_dict(const StateDict& state) {
  if (state.contains("checksum")) saved = state.at("checksum").item<std::int64_t>();
}

std::vector<Tensor> peek(const dist::Dataset& data, const dist::Dataset::Indices& indices) {
  const Scoped own_numbers(Generator::current(), Generator());
  return data.get_all(indices);
}

}  // namespace shardgrad::detail
