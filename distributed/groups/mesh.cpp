#include "shardgrad/distributed/groups/mesh.h"

#include "shardgrad/core/check.h"

namespace shardgrad::dist {

using detail::check;

Mesh::Mesh(const ProcessGroup& group, std::vector<MeshDimension> dimensions) {
  MeshDimension* rest = nullptr;
  std::int64_t given = 1;
  std::string product;
  for (MeshDimension& dimension : dimensions) {
    if (dimension.size == -1 && rest == nullptr) {
      rest = &dimension;
      continue;
    }
    check(dimension.size > 0, "Mesh: {} has size {}; sizes are positive, or -1 once",
          dimension.name, dimension.size);
    given = std::min<std::int64_t>(given * dimension.size, group.size() + 1);
    product += fmt::format("{}{} {}", product.empty() ? "" : " x ", dimension.name, dimension.size);
  }
  check(rest != nullptr ? group.size() % given == 0 : group.size() == given,
        "Mesh: {} does not {} the {} ranks", product, rest != nullptr ? "divide" : "make",
        group.size());
  if (rest != nullptr) rest->size = static_cast<int>(group.size() / given);

  int stride = group.size();
  for (const auto& [name, size] : dimensions) {
    stride /= size;
    const int first_member = group.rank() - group.rank() / stride % size * stride;
    const bool added =
        groups_.emplace(name, size == group.size() ? group : group.split(first_member)).second;
    check(added, "Mesh: the name {} is used twice", name);
  }
}

const ProcessGroup& Mesh::operator[](const std::string& name) const {
  check(groups_.contains(name), "Mesh: there is no dimension {}", name);
  return groups_.at(name);
}

}  // namespace shardgrad::dist
