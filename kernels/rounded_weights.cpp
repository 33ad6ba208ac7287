#include "shardgrad/kernels/rounded_weights.h"

#include <mutex>

#include "shardgrad/kernels/launch.h"

namespace shardgrad {

struct detail::RoundedCopy {
  Array array;
  std::uint64_t version;
};

namespace kernels {
namespace {

std::mutex copies_mutex;  // ranks that are threads may share a frozen model

/// Writes through a raw pointer do not change the version, so an exposed weight keeps no copy.
bool can_keep_copy(const Array& weight) {
  const detail::Storage& storage = weight.storage();
  return weight.dtype() == float32 && storage.kind() == MemoryKind::weights &&
         !storage.borrowed() && !storage.exposed() && weight.nbytes() == storage.bytes() &&
         weight.is_contiguous();
}

Array current_copy(const Array& weight) {
  const std::scoped_lock lock(copies_mutex);
  auto& kept = weight.storage().rounded_copy;
  // A hook on saved tensors could also have written to the copy.
  if (kept && (kept->version != weight.storage().version() || kept->array.storage().version() > 0))
    kept = nullptr;
  return kept ? kept->array : Array();
}

}  // namespace

Array rounded(const Array& array, DType dtype) {
  if (!array.defined() || element_size(dtype) != 2 || !can_keep_copy(array))
    return cast(array, dtype);
  Array copy = current_copy(array);
  if (copy.defined() && copy.dtype() == dtype) return copy.view(array.shape());
  copy = cast(array, dtype);
  copy.storage().classify(MemoryKind::weights);
  keep_rounded(array, copy);
  return copy;
}

Array take_rounded(const Array& weight) {
  if (!can_keep_copy(weight)) return {};
  Array copy = current_copy(weight);
  const std::scoped_lock lock(copies_mutex);
  weight.storage().rounded_copy = nullptr;
  return copy.shared() ? Array() : std::move(copy);
}

void keep_rounded(const Array& weight, const Array& copy) {
  const std::scoped_lock lock(copies_mutex);
  weight.storage().rounded_copy =
      std::make_shared<detail::RoundedCopy>(detail::RoundedCopy{copy, weight.storage().version()});
}

}  // namespace kernels
}  // namespace shardgrad
