#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "shardgrad/autograd/ops/elementwise.h"
#include "shardgrad/autograd/tensor_impl.h"

namespace shardgrad::detail {

/// Adds up values, such as squared norms, that this rank has computed from its parts of several
/// tensors. Each value must still be summed over the groups of ranks that divide its tensor.
class PartialSums {
 public:
  using Groups = std::vector<std::shared_ptr<ShardGroup>>;

  void add(const Groups& groups, const Tensor& value) {
    const auto same = std::ranges::find(sums_, groups, &Sum::groups);
    if (same == sums_.end()) return sums_.push_back({groups, value});
    same->value += value.to(same->value.device());
  }

  /// The total over all tensors and ranks; a collective. The sum with the most groups left goes
  /// first: it is summed over one group, and then merged with the sum that has the remaining
  /// groups. Pipeline stages without the parameter have that shorter sum too, so all ranks of a
  /// group run the same collectives.
  Tensor total() && {
    while (true) {
      const auto longest =
          std::ranges::max_element(sums_, {}, [](const Sum& sum) { return sum.groups.size(); });
      if (longest->groups.empty()) return longest->value;
      const auto [groups, value] = *longest;
      sums_.erase(longest);
      groups.front()->sum_over_ranks(array_of(value));
      add({groups.begin() + 1, groups.end()}, value);
    }
  }

 private:
  struct Sum {
    Groups groups;
    Tensor value;
  };
  std::vector<Sum> sums_;
};

}  // namespace shardgrad::detail
