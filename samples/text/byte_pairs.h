#pragma once

#include <array>
#include <bitset>
#include <cstdint>
#include <functional>
#include <string>
#include <unordered_map>
#include <vector>

namespace samples {

/// With this hash, a `WordMap` can be searched by `string_view`, without copying the word.
struct WordHash : std::hash<std::string_view> {
  using is_transparent = void;
};
template <class Value>
using WordMap = std::unordered_map<std::string, Value, WordHash, std::equal_to<>>;

/// Byte-pair encoding of single words.
class BytePairs {
 public:
  using Merge = std::pair<std::string, std::string>;
  struct Options {
    bool ignore_merges = false;  ///< a word that is in the vocabulary becomes that one token
    std::int32_t unknown = -1;   ///< the id for a byte without a token; -1 drops such bytes
    bool fuse_unknown = false;
  };

  /// Tokens are spelt as GPT-2's files spell them, with a printable letter for each byte. Merges
  /// earlier in the list are applied first. Error messages start with `source`.
  BytePairs(const WordMap<std::int32_t>& ids, const std::vector<Merge>& merges, Options options,
            const std::string& source);

  std::int64_t size() const { return std::ssize(bytes_); }
  const std::string& bytes_of(std::int64_t id) const { return bytes_.at(id); }
  bool has_every_byte() const;
  /// Appends the word's ids to `ids`.
  void encode(std::string_view word, std::vector<std::int32_t>& ids) const;

 private:
  struct Rule {
    std::int32_t left = -1;  // -1 marks an empty slot of `rules_`
    std::int32_t right = -1;
    std::int32_t priority = 0;
    std::int32_t result = 0;
  };

  std::size_t slot_of(std::int32_t left, std::int32_t right) const;
  std::size_t seam_of(std::int32_t left, std::int32_t right) const;
  /// Merges the ids from `first` on.
  void merge(std::vector<std::int32_t>& ids, std::size_t first) const;

  Options options_;
  std::vector<std::string> bytes_;
  std::array<std::int32_t, 256> byte_ids_{};
  WordMap<std::int32_t> whole_words_;  // filled only with `ignore_merges`
  std::vector<Rule> rules_;            // a hash table, with open addressing
  // Whether some rule has each hash. Most pairs have no rule, and this table, unlike `rules_`, is
  // small enough to stay in the cache.
  std::vector<bool> hashes_;
  // Whether some merge joins a token that ends in one given byte to a token that starts with
  // another.
  std::bitset<1U << 16U> seams_;
};

}  // namespace samples
