#pragma once

#include <string>
#include <vector>

#include "distributed/models.h"

namespace support {

inline const std::vector<std::string> over_ranks{"ddp", "zero1", "zero2", "fsdp", "hsdp"};

/// Hybrid sharding is over pairs, where the ranks allow.
template <class Model>
sg::dist::Parallel<Model> wrap(const std::string& strategy, const sg::nn::Handle<Model>& model,
                               const sg::dist::ProcessGroup& world,
                               sg::dist::FSDPOptions options = {}) {
  if (strategy == "ddp") return sg::dist::DDP(model, world, {.bucket_cap_mb = 1e-3});
  if (strategy == "zero1") options.sharding_strategy = sg::dist::ShardingStrategy::zero1;
  if (strategy == "zero2") options.sharding_strategy = sg::dist::ShardingStrategy::zero2;
  if (strategy == "hsdp") options.shard_size = world.size() % 2 == 0 ? 2 : 1;
  return sg::dist::FSDP(model, world, options);
}

inline void under_every_strategy(
    int ranks, const std::function<void(const std::string&, sg::dist::ProcessGroup&)>& body) {
  for (const std::string& strategy : over_ranks) {
    on_ranks(ranks, [&](sg::dist::ProcessGroup& world) {
      SCOPED_TRACE(strategy);
      body(strategy, world);
    });
  }
}

/// The mean over the ranks of each one's loss, for a model on one rank.
inline sg::Tensor mean_over_ranks(int ranks, const std::function<sg::Tensor(int rank)>& loss) {
  sg::Tensor sum = loss(0);
  for (int rank = 1; rank < ranks; ++rank) sum = sum + loss(rank);
  return sum / ranks;
}

}  // namespace support
