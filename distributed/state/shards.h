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

/// The tensors read only what is taken from them, and only then. Reader 0 checks that the shards
/// hold every element exactly once. The others open a file only when they miss an element.
StateDict open_shards(const std::filesystem::path& checkpoint, const Manifest& manifest,
                      int reader = 0, int readers = 1);

/// The entries "part.KEY", under their keys.
StateDict part_of(const StateDict& state, const std::string& part);

}  // namespace shardgrad::detail
