#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "text/token_file.h"
#include "text/tokenizer.h"
#include "training/require.h"

namespace samples {

/// The tokens of several files, one after the other.
class Corpus {
 public:
  /// A folder stands for the files below it, sorted by path, without hidden ones. `format` is text,
  /// or else bytes, uint16 or int32: ids as they lie in the files, which are mapped and not read.
  /// Except under bytes, a .npy and a file with llm.c's header are known by how they start.
  Corpus(const std::vector<std::string>& paths, const std::string& format,
         const Tokenizer& tokenizer);

  /// Whether `output`, which need not exist yet, is or would be among the files of `path`.
  static bool would_read(const std::string& path, const std::string& output);
  /// Whether any of the files is a .npy or has llm.c's header.
  static bool holds_ids(const std::vector<std::string>& paths);
  /// The first file that starts like JSON Lines of conversations.
  static std::optional<std::filesystem::path> find_conversations(
      const std::vector<std::string>& paths);

  std::int64_t size() const { return ends_.empty() ? 0 : ends_.back(); }
  /// As int64.
  sg::Tensor tokens(std::int64_t first, std::int64_t count) const;
  /// The tokens from `first` to `end`, as samples of `context` inputs and their successors. Taking
  /// one throws if it has an id that the model lacks.
  sg::dist::Dataset samples(std::int64_t first, std::int64_t end, std::int64_t context,
                            std::int64_t vocab) const;

  /// Reads the tokens from `first` to `end`, but at most 2^26, so that a large corpus starts at
  /// once. It throws if one is an id that the model lacks, and returns their checksum.
  std::uint32_t survey(std::int64_t first, std::int64_t end, std::int64_t vocab) const;

 private:
  struct File {
    std::filesystem::path path;
    IdLayout layout;
    bool mapped = true;
    sg::Tensor ids;  // as bytes, or a text's as int32; undefined if it is mapped for each use
  };

  /// Calls `visit` with each file that has some of these tokens, their start in it and their end.
  void for_each_part(std::int64_t first, std::int64_t count, const auto& visit) const;

  std::vector<File> files_;
  std::vector<std::int64_t> ends_;
};

}  // namespace samples
