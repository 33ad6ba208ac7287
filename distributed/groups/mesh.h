#pragma once

#include <map>
#include <string>
#include <vector>

#include "shardgrad/distributed/groups/process_group.h"

namespace shardgrad::dist {

struct MeshDimension {
  std::string name;
  /// One may be -1, for the remaining factor of the ranks.
  int size;
};

/// Ranks as a grid. Neighbours differ in the last dimension, so give that the busiest traffic:
///
///     Mesh mesh(world, {{"pp", 2}, {"dp", -1}, {"tp", 2}});
class Mesh {
 public:
  /// A collective.
  Mesh(const ProcessGroup& group, std::vector<MeshDimension> dimensions);

  /// The ranks that differ from this one in that dimension only.
  const ProcessGroup& operator[](const std::string& name) const;

 private:
  std::map<std::string, ProcessGroup> groups_;
};

}  // namespace shardgrad::dist
