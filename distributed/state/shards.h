#pragma once

#include "shardgrad/autograd/serialize.h"
#include "shardgrad/distributed/state/manifest.h"

// The files that hold a checkpoint's values.
namespace shardgrad::detail {

/// Writes this rank's part of each tensor.
void write_shard(const std::filesystem::path& path, const StateDict& tensors, bool compress);

/// Checks that the shards hold every element exactly once. The tensors read only what is taken
/// from them, and only then.
StateDict open_shards(const std::filesystem::path& checkpoint, const Manifest& manifest);

}  // namespace shardgrad::detail
