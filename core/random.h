#pragma once

#include <cstdint>
#include <map>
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
};

/// All of a rank's random state. It holds counters only, so a copy replays the same numbers.
struct Generator {
  static Generator& current();

  /// Numbers for an array of this shape. Inside a batch they depend on the step, the module, its
  /// draws so far and the samples' places in the global batch, and so not on the layout. Outside
  /// one, every rank draws its own.
  RandomKey draw(const Shape& shape);
  /// Numbers for the next parameter to be declared, the same on every rank.
  RandomKey draw_for_parameter();

  void reseed(std::uint64_t seed);
  void enter_batch(std::optional<BatchPosition> position);

  /// What `enter_batch` replaces, for a nested loop to put back.
  struct Batch {
    std::optional<BatchPosition> position;
    std::map<std::uint64_t, std::uint64_t> draws_by_module;
  };
  Batch batch;
  /// The key of the path of the module that is running.
  std::uint64_t module = 0;

  /// Between a column-parallel and a row-parallel layer, features and heads are one of equal parts.
  struct Split {
    int part = 0;
    int parts = 1;
    std::int64_t features = 0;  // in a part
  };
  Split split;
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

std::uint64_t key_of(std::string_view text);

}  // namespace shardgrad::detail
