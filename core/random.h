#pragma once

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
  bool filler = false;  // the share is empty, and its one sample has weight 0
  bool padded = false;  // the arrays' lengths depend on which samples came together
};

/// All of a rank's random state. It holds counters only, so a copy replays the same numbers.
struct Generator {
  static Generator& current();

  /// Numbers for an array of this shape. Inside a batch they depend on the step, the module, its
  /// draws so far and the samples' places in the global batch, and so not on the layout. Outside
  /// one, every rank draws its own.
  ///
  /// `per_sample` says whether the array has elements for each sample, or is one for the whole
  /// batch. If the caller cannot know, the shape decides.
  RandomKey draw(const Shape& shape, std::optional<bool> per_sample = {});
  /// Numbers for the next parameter to be declared, the same on every rank.
  RandomKey draw_for_parameter();

  void reseed(std::uint64_t seed);
  void enter_batch(std::optional<BatchPosition> position);

  using DrawsByModule = std::map<std::uint64_t, std::uint64_t>;
  /// What `enter_batch` replaces, for a nested loop to put back.
  struct Batch {
    std::optional<BatchPosition> position;
    DrawsByModule draws_by_module;
    bool fetching = false;  // a dataset is drawing, so every array belongs to some sample
  };
  Batch batch;
  /// The key of the path of the module that is running.
  std::uint64_t module = 0;

  /// What was drawn for this microbatch in another process or thread. Counting goes on from there
  /// once that work's result is in use; what comes before is code that both sides run.
  struct EarlierDraws {
    DrawsByModule counts;
    bool in_use = false;
  };
  std::shared_ptr<EarlierDraws> earlier;

  /// Ranks that must draw alike outside a batch all draw as this one.
  std::optional<int> drawing_rank;

  /// What a checkpoint keeps.
  struct Counters {
    std::uint64_t seed = 0;
    std::uint64_t draws = 0;
    std::uint64_t parameters = 0;
  };
  Counters counters;
};

/// Inside a batch, makes the numbers until the end of the scope those of one sample of a dataset.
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
