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
  /// A folder stands for the files below it, sorted by path, without hidden ones. `format` is
  /// "text", which is tokenized, or "bytes", "uint16" or "int32" for files that hold ids of that
  /// type. Files of ids are mapped into memory and not read. Unless the format is "bytes", a .npy
  /// or a file with llm.c's header is recognised by its first bytes, and its header gives the type.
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
  /// The `count` ids from `first` on, as int64.
  sg::Tensor tokens(std::int64_t first, std::int64_t count) const;
  /// The tokens from `first` to `end`, as samples of `context` inputs with the next ids as targets.
  /// Fetching a sample throws if it has an id outside the model's `vocab`.
  sg::dist::Dataset samples(std::int64_t first, std::int64_t end, std::int64_t context,
                            std::int64_t vocab) const;

  /// Checks that the ids from `first` to `end` are within the model's `vocab`, and returns their
  /// checksum. It stops after 2^26 ids, so that training on a large corpus can start at once.
  std::uint32_t survey(std::int64_t first, std::int64_t end, std::int64_t vocab) const;

 private:
  struct File {
    std::filesystem::path path;
    IdLayout layout;
    bool mapped = true;
    // The file's bytes, or a tokenized text's ids as int32. It is undefined if the file is mapped
    // anew for each use.
    sg::Tensor ids;
  };

  /// Calls `visit(file, start, end)` for each file that has some of these tokens. `start` and `end`
  /// count tokens within that file.
  void for_each_part(std::int64_t first, std::int64_t count, const auto& visit) const;

  std::vector<File> files_;
  std::vector<std::int64_t> ends_;
};

}  // namespace samples
