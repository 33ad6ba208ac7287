#include "shardgrad/nn/containers.h"

#include "shardgrad/core/check.h"

namespace shardgrad {

std::size_t detail::Container::position(std::int64_t index) const {
  check(index >= -size() && index < size(), "module list: index {} is out of range for {} modules",
        index, size());
  return index < 0 ? index + size() : index;
}

Tensor nn::Sequential::forward(Tensor x) const {
  for (const auto& step : steps_) x = step(x);
  return x;
}

}  // namespace shardgrad
