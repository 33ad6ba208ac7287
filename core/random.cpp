#include "shardgrad/core/random.h"

#include "shardgrad/core/rank.h"

namespace shardgrad::detail {
namespace {

enum Purpose : std::uint8_t { for_rank, for_batch, for_parameter };

std::uint64_t derive(std::uint64_t key, auto... parts) {
  ((key = derive_key(key, static_cast<std::uint64_t>(parts))), ...);
  return key;
}

}  // namespace

Generator& Generator::current() {
  thread_local Generator generator;
  return generator;
}

RandomKey Generator::draw(const Shape& shape) {
  if (!batch.position)
    return {
        derive(counters.seed, for_rank, drawing_rank.value_or(this_rank().rank), counters.draws++),
        0};
  const auto [step, first_sample, samples, filler] = *batch.position;
  const std::uint64_t key =
      derive(counters.seed, for_batch, step, module, batch.draws_by_module[module]++);
  const bool batch_major = !shape.empty() && shape[0] % samples == 0;
  return {key, batch_major ? shape.numel() / samples * first_sample : 0};
}

RandomKey Generator::draw_for_parameter() {
  return {derive(counters.seed, for_parameter, counters.parameters++), 0};
}

void Generator::reseed(std::uint64_t seed) {
  counters = {seed};
  batch.draws_by_module.clear();
}

void Generator::enter_batch(std::optional<BatchPosition> position) { batch = {position, {}}; }

std::uint64_t key_of(std::string_view text) {
  std::uint64_t key = 0;
  for (const char letter : text) key = derive_key(key, static_cast<unsigned char>(letter));
  return key;
}

}  // namespace shardgrad::detail
