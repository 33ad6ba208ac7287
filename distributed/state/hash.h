#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "shardgrad/nn/module.h"

namespace shardgrad::dist {

/// Hashes of 16 hexadecimal digits, which one changed bit changes. They tell runs apart, and are no
/// defence against forgery.
struct WeightsHash {
  /// The hash of all the tensors, with their names, shapes and dtypes.
  std::string whole;
  /// Each parameter's name and hash, in the model's order, and then each buffer's.
  std::vector<std::pair<std::string, std::string>> tensors;

  /// The name of the first tensor that differs, or that only one of the two has.
  std::optional<std::string> first_difference(const WeightsHash& other) const;
  bool operator==(const WeightsHash&) const = default;
};

/// Hashes a model's parameters and buffers. The result is the same under any layout and on any
/// device. Each rank reads only its own part, and nothing is gathered. It is a collective if the
/// model is divided among ranks.
WeightsHash weights_hash(const nn::Module& model);

}  // namespace shardgrad::dist
