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
  /// Returns the whole tensor. It is a collective, so every rank must call it.
  std::function<sg::Tensor()> gather;
};

/// The files that `publish` is to write.
struct Draft {
  std::string tensor_file;
  std::map<std::string, OutgoingTensor> tensors;
  sg::DType dtype = sg::float32;
  /// Writes the other files into the folder that it is given.
  std::function<void(const std::filesystem::path&)> write_others;
  /// Files that are removed from the folder, unless the draft has a new file of the same name.
  std::vector<std::string> outdated;
};

/// Every rank must call it. Rank 0 writes, with one tensor in memory at a time, and moves the files
/// into `folder` only once all are written, so a failure leaves the old ones as they were.
void publish(const std::filesystem::path& folder, const Draft& draft,
             const sg::dist::ProcessGroup& world);

}  // namespace samples::hugging_face
