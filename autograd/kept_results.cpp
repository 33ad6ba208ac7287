#include "shardgrad/autograd/kept_results.h"

#include <algorithm>

namespace shardgrad::detail {

Array KeptResults::next(const Shape& shape, DType dtype, Device device) {
  if (!replaying_) return results_.emplace_back(Result{shape, dtype, {shape, dtype, device}}).array;
  check(taken_ < results_.size() && results_[taken_].shape == shape &&
            results_[taken_].dtype == dtype,
        "checkpoint: the function took another path when it ran again: it made a product of {} {} "
        "where the first run did not",
        dtype, shape);
  Array array = std::exchange(results_[taken_++].array, {});
  return array.defined() ? array : Array(shape, dtype, device);
}

void KeptResults::forget(const Array& result) {
  if (!replaying_ && !results_.empty() && results_.back().array.same_view(result))
    results_.back().array = {};
}

bool KeptResults::start_replay() {
  const auto is_changed = [](const Result& result) {
    return result.array.defined() &&
           (result.array.storage().version() > 0 || result.array.storage().exposed());
  };
  if (!std::exchange(replaying_, true) && std::ranges::none_of(results_, is_changed)) return true;
  results_.clear();
  return false;
}

void KeptResults::finish_replay() const {
  check(taken_ == results_.size(),
        "checkpoint: the function took another path when it ran again: it made {} products, and "
        "first {}",
        taken_, results_.size());
}

}  // namespace shardgrad::detail
