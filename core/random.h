#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string_view>

#include "shardgrad/core/philox.h"
#include "shardgrad/core/shape.h"

namespace shardgrad::detail {

/// The part of a step's global batch that a rank is working on.
struct BatchPosition {
  std::uint64_t step = 0;
  std::int64_t first_sample = 0;
  std::int64_t samples = 1;
  bool filler = false;  // the rank has no samples, and computes on a stand-in of weight 0
  bool padded = false;  // samples are padded to a length that depends on their neighbours
};

/// All of a rank's random state. It holds counters only, so a copy replays the same numbers.
struct Generator {
  static Generator& current();

  /// Chooses the random numbers for an array of this shape. Inside a batch they depend on the step,
  /// the running module, that module's draws so far and the samples' places in the global batch,
  /// but not on how the batch is divided among ranks. Outside a batch, every rank draws its own.
  ///
  /// `per_sample` says whether the array has elements for each sample, or is one for the whole
  /// batch. If the caller cannot know, the shape decides.
  RandomKey draw(const Shape& shape, std::optional<bool> per_sample = {});
  /// Numbers for the next parameter to be declared, the same on every rank.
  RandomKey draw_for_parameter();

  void reseed(std::uint64_t seed);
  void enter_batch(std::optional<BatchPosition> position);

  using DrawsByModule = std::map<std::uint64_t, std::uint64_t>;
  /// The state that `enter_batch` replaces. A nested loop over data saves it and puts it back.
  struct Batch {
    std::optional<BatchPosition> position;
    DrawsByModule draws_by_module;
    bool fetching = false;  // a dataset is drawing, so every array belongs to some sample
  };
  Batch batch;
  /// The running module's path, hashed by `key_of`.
  std::uint64_t module = 0;

  /// How often each module drew for this microbatch in another process or thread. Once the result
  /// of that work is in use, counting goes on from these counts. Until then they are ignored,
  /// because the code that runs before that point runs on both sides and must draw alike.
  struct EarlierDraws {
    DrawsByModule counts;
    std::atomic<bool> in_use = false;  // DataParallel's replicas share it
  };
  std::shared_ptr<EarlierDraws> earlier;

  /// If set, draws outside a batch use this rank's numbers, so that several ranks can draw alike.
  std::optional<int> drawing_rank;

  /// What a checkpoint keeps.
  struct Counters {
    std::uint64_t seed = 0;
    std::uint64_t draws = 0;
    std::uint64_t parameters = 0;
  };
  Counters counters;
};

/// Inside a batch, and until the end of the scope, random numbers depend on the step and on a
/// sample's `index` in its dataset, whichever rank fetches the sample.
class [[nodiscard]] SampleScope {
 public:
  explicit SampleScope(std::int64_t index);
  SampleScope(const SampleScope&) = delete;
  SampleScope& operator=(const SampleScope&) = delete;
  ~SampleScope();

 private:
  Generator::Batch outer_ = Generator::current().batch;
};

/// Keeps loops over data from repeating each other's numbers when they have the same seed and
/// epoch, as those of a loader that is built anew for every epoch do. Seeding starts it afresh.
struct LoopHistory {
  static LoopHistory& current();

  /// For the key of a seed and an epoch, how many loops that drew numbers have ended.
  std::map<std::uint64_t, std::int64_t> passes;
  std::uint64_t draws_in_batches = 0;
};

std::uint64_t key_of(std::string_view text);

}  // namespace shardgrad::detail
