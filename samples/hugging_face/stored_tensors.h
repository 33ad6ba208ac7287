#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "training/require.h"

namespace samples::hugging_face {

/// The tensors in a folder's STEM.safetensors, or in the files that STEM.safetensors.index.json
/// lists. A name is found with or without `prefix`. For error messages, `described_by` names the
/// file that says which tensors there should be, such as config.json.
class StoredTensors {
 public:
  StoredTensors(std::filesystem::path folder, const std::string& stem, std::string prefix,
                std::string described_by);

  bool contains(const std::string& name) const { return entries_.contains(bare(name)); }
  void expect(const std::string& name, const sg::Shape& shape) const;
  /// Copies this rank's part of the tensor `name` into `parameter`. The tensor then counts as
  /// taken.
  void load(const std::string& name, const sg::Tensor& parameter, bool transposed = false);
  /// `alias` is another name of the tensor `name`. The folder may have either, or both if they are
  /// equal.
  void tie(const std::string& alias, const std::string& name);
  void ignore_all_ending_in(const std::string& end);
  /// Throws if the folder has a tensor that was neither loaded nor ignored.
  void expect_all_taken() const;

 private:
  struct Entry {
    sg::SafetensorsFile file;
    std::string key;
  };
  std::string bare(const std::string& name) const;

  std::filesystem::path folder_;
  std::string prefix_;
  std::string described_by_;
  std::map<std::string, Entry> entries_;
};

}  // namespace samples::hugging_face
