#include "shardgrad/core/random.h"

#include <algorithm>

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

LoopHistory& LoopHistory::current() {
  thread_local LoopHistory history;
  return history;
}

RandomKey Generator::draw(const Shape& shape, std::optional<bool> per_sample) {
  if (!batch.position)
    return {
        derive(counters.seed, for_rank, drawing_rank.value_or(this_rank().rank), counters.draws++),
        0};
  const auto [step, first_sample, samples, filler, padded] = *batch.position;
  std::uint64_t& count = batch.draws_by_module[module];
  if (earlier && earlier->in_use && earlier->counts.contains(module))
    count = std::max(count, earlier->counts.at(module));
  const std::uint64_t key = derive(counters.seed, for_batch, step, module, count++);
  ++LoopHistory::current().draws_in_batches;

  const bool batch_first = !shape.empty() && shape[0] % samples == 0;
  const bool batch_second = shape.size() > 2 && shape[1] == samples;
  if (!per_sample.value_or(batch_first || batch_second || batch.fetching)) return {key, 0};
  if (batch_first && padded) return {key, RandomKey::sample_spacing * first_sample, samples};
  if (batch_first) return {key, shape.numel() / samples * first_sample};
  // The elements' places in the global batch are unknown, so each share of the batch gets its own
  // key.
  return {first_sample == 0 ? key : derive(key, first_sample), 0};
}

RandomKey Generator::draw_for_parameter() {
  return {derive(counters.seed, for_parameter, counters.parameters++), 0};
}

void Generator::reseed(std::uint64_t seed) {
  counters = {seed};
  batch.draws_by_module.clear();
  LoopHistory::current().passes.clear();
}

void Generator::enter_batch(std::optional<BatchPosition> position) { batch = {position, {}}; }

SampleScope::SampleScope(std::int64_t index) {
  if (outer_.position)
    Generator::current().enter_batch(BatchPosition{derive(outer_.position->step, index)});
}

SampleScope::~SampleScope() { Generator::current().batch = std::move(outer_); }

std::uint64_t key_of(std::string_view text) {
  std::uint64_t key = 0;
  for (const char letter : text) key = derive_key(key, static_cast<unsigned char>(letter));
  return key;
}

}  // namespace shardgrad::detail
