#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "training/require.h"

namespace samples::hugging_face {

/// The tensors in a folder's STEM.safetensors, or in the files of its index. A name is found with
/// or without `prefix`. `described_by` names the file that says what they should be.
class StoredTensors {
 public:
  StoredTensors(std::filesystem::path folder, const std::string& stem, std::string prefix,
                std::string described_by);

  bool contains(const std::string& name) const { return entries_.contains(bare(name)); }
  void expect(const std::string& name, const sg::Shape& shape) const;
  /// Gives `parameter` this rank's part of a tensor, which then counts as taken.
  void load(const std::string& name, const sg::Tensor& parameter, bool transposed = false);
  /// `alias` is another name of the tensor `name`. The folder may have either, or both if they are
  /// equal.
  void tie(const std::string& alias, const std::string& name);
  void ignore_all_ending_in(const std::string& end);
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
