#pragma once

#include <string>
#include <vector>

#include "shardgrad/distributed/training/trainer.h"

namespace shardgrad::detail {

/// Before the first step: throws for what cannot work, and returns warnings of likely slips.
std::vector<std::string> review(const training::DistributedModel& model,
                                const optim::Optimizer& optimizer,
                                const training::Settings& settings, const training::Task& task);

/// Whether some targets have the value that `cross_entropy` ignores by default.
bool has_ignored_targets(const dist::Batch& batch);

}  // namespace shardgrad::detail
