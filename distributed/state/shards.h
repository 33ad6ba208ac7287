#pragma once

#include "shardgrad/autograd/serialize.h"
#include "shardgrad/distributed/state/manifest.h"

// The files that hold a checkpoint's values.
namespace shardgrad::detail {

/// Writes this rank's part of each tensor.
void write_shard(const std::filesystem::path& path, const StateDict& tensors, bool compress);

/// Checks the files' sizes and checksums: every `readers`-th of them, from number `reader` on.
void verify_shards(const std::filesystem::path& checkpoint, const Manifest& manifest,
                   int reader = 0, int readers = 1);

/// Returns lazy tensors, which read from the files only the elements that are asked for. Reader 0
/// checks that the shards hold every element exactly once. The other readers open a further file
/// only when they lack an element.
StateDict open_shards(const std::filesystem::path& checkpoint, const Manifest& manifest,
                      int reader = 0, int readers = 1);

/// The entries "part.KEY", under their keys.
StateDict part_of(const StateDict& state, const std::string& part);

}  // namespace shardgrad::detail
