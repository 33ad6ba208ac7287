#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "training/require.h"

// Writing a folder from a model that is divided among the ranks.
namespace samples::hugging_face {

/// Makes the folder, and refuses one that cannot be written or has no room for `bytes`.
void prepare_folder(const std::filesystem::path& folder, double bytes = 0);

struct OutgoingTensor {
  sg::Shape shape;
  /// A collective that makes the whole tensor.
  std::function<sg::Tensor()> gather;
};

struct Draft {
  std::string tensor_file;
  std::map<std::string, OutgoingTensor> tensors;
  sg::DType dtype = sg::float32;
  /// Writes the other files into the folder that it is given.
  std::function<void(const std::filesystem::path&)> write_others;
  /// Files of the old model that must go if the new one has none of that name.
  std::vector<std::string> outdated;
};

/// Every rank must call it. Rank 0 writes, with one tensor in memory at a time, and moves the files
/// into `folder` only once all are written, so a failure leaves the old ones as they were.
void publish(const std::filesystem::path& folder, const Draft& draft,
             const sg::dist::ProcessGroup& world);

}  // namespace samples::hugging_face
