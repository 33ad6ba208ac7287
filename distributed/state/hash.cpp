#include "shardgrad/distributed/state/hash.h"

#include <cstring>
#include <map>

#include "shardgrad/autograd/ops/creation.h"
#include "shardgrad/autograd/partial_sums.h"
#include "shardgrad/core/random.h"

namespace shardgrad::dist {
namespace {

using namespace detail;

/// SplitMix64's last step: different numbers stay different, and each bit affects all.
std::uint64_t scrambled(std::uint64_t x) {
  x = (x ^ (x >> 30U)) * 0xBF58476D1CE4E5B9U;
  x = (x ^ (x >> 27U)) * 0x94D049BB133111EBU;
  return x ^ (x >> 31U);
}

/// Each element is hashed with its place in the whole tensor. The sum of those hashes wraps around
/// and never rounds, so it does not matter which rank has which element.
std::uint64_t sum_of_element_hashes(const Tensor& tensor, const Placement& placement) {
  if (placement.duplicate) return 0;
  const Array host = kernels::contiguous(kernels::move_to(local_value(tensor), cpu));
  const std::size_t size = element_size(host.dtype());
  const std::byte* element = host.bytes().data();
  std::uint64_t sum = 0;
  for (const Run& run : placement.runs) {
    for (std::int64_t place = run.first; place < run.first + run.count; ++place, element += size) {
      std::uint64_t bits = 0;
      std::memcpy(&bits, element, size);
      sum += scrambled(scrambled(place + 1) ^ bits);
    }
  }
  return sum;
}

std::string digits_of(std::uint64_t hash) { return fmt::format("{:016x}", hash); }

}  // namespace

WeightsHash weights_hash(const nn::Module& model) {
  nn::NamedTensors state = model.named_parameters();
  std::ranges::move(model.named_buffers(), std::back_inserter(state));

  // A sum travels as two halves, so that adding those of all ranks cannot overflow.
  const auto no_halves = [&] { return std::vector<std::int64_t>(2 * state.size()); };
  PartialSums sums;
  sums.add({}, from_data(no_halves()));
  for (std::size_t i = 0; i < state.size(); ++i) {
    const Placement placement = placement_of(state[i].second);
    const std::uint64_t sum = sum_of_element_hashes(state[i].second, placement);
    std::vector<std::int64_t> halves = no_halves();
    halves[2 * i] = static_cast<std::uint32_t>(sum);
    halves[2 * i + 1] = static_cast<std::uint32_t>(sum >> 32U);
    sums.add(placement.groups, from_data(halves));
  }
  const std::vector<std::int64_t> halves = std::move(sums).total().to_vector<std::int64_t>();

  WeightsHash result;
  std::uint64_t whole = 0;
  for (std::size_t i = 0; i < state.size(); ++i) {
    const auto& [name, tensor] = state[i];
    const std::uint64_t sum =
        halves[2 * i] + (static_cast<std::uint64_t>(halves[2 * i + 1]) << 32U);
    const std::uint64_t hash =
        derive_key(sum, key_of(fmt::format("{} {}", tensor.dtype(), tensor.full_shape())));
    result.tensors.emplace_back(name, digits_of(hash));
    whole = derive_key(derive_key(whole, key_of(name)), hash);
  }
  result.whole = digits_of(whole);
  return result;
}

std::optional<std::string> WeightsHash::first_difference(const WeightsHash& other) const {
  for (const auto& [listed, searched] : {std::pair(this, &other), std::pair(&other, this)}) {
    std::map<std::string, std::string> by_name(searched->tensors.begin(), searched->tensors.end());
    for (const auto& [name, hash] : listed->tensors) {
      if (by_name[name] != hash) return name;
    }
  }
  return std::nullopt;
}

}  // namespace shardgrad::dist
