#pragma once

#include <cstdint>

#include "training/require.h"

// Made-up data. A sample depends only on the seed and its index, so all ranks see the same dataset.
namespace samples {

/// Random features from 0 to 1, with random labels.
sg::dist::Dataset noise(std::int64_t size, std::int64_t features, std::int64_t classes,
                        std::uint64_t seed);

/// Random sequences, with the same sequences sorted as their targets.
sg::dist::Dataset sorting_task(std::int64_t size, std::int64_t length, std::int64_t vocab,
                               std::uint64_t seed);

}  // namespace samples
