#pragma once

#include <map>
#include <string>
#include <vector>

#include "shardgrad/distributed/groups/process_group.h"

namespace shardgrad::dist {

/// One axis of a `Mesh`.
struct MeshDimension {
  /// The name under which `Mesh::operator[]` finds the dimension's group.
  std::string name;
  /// The number of ranks along it. One dimension may have -1, for the remaining factor of the
  /// ranks.
  int size;
};

/// Arranges a group's ranks as a grid. Consecutive ranks differ in the last dimension, and tend to
/// share a machine, so put the dimension with the most traffic last:
///
///     Mesh mesh(world, {{"pp", 2}, {"dp", -1}, {"tp", 2}});
class Mesh {
 public:
  /// A collective. It throws unless the product of the sizes is the group's size.
  Mesh(const ProcessGroup& group, std::vector<MeshDimension> dimensions);

  /// The ranks that differ from this one in that dimension only.
  const ProcessGroup& operator[](const std::string& name) const;

 private:
  std::map<std::string, ProcessGroup> groups_;
};

}  // namespace shardgrad::dist
