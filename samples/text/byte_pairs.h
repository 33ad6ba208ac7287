#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <unordered_map>
#include <vector>

namespace samples {

/// Byte-pair encoding of single words.
class BytePairs {
 public:
  using Merge = std::pair<std::string, std::string>;

  /// Tokens are spelt as GPT-2's files spell them, with a printable letter for each byte. Earlier
  /// merges come first. Errors start with `source`.
  BytePairs(const std::map<std::string, std::int64_t>& ids, const std::vector<Merge>& merges,
            const std::string& source);

  std::int64_t size() const { return std::ssize(bytes_); }
  const std::string& bytes_of(std::int64_t id) const { return bytes_.at(id); }
  /// -1 if there is no such token.
  std::int32_t id_of(const std::string& bytes) const;
  std::vector<std::int32_t> encode(std::string_view word) const;

 private:
  struct Rule {
    std::int32_t priority;
    std::int32_t result;
  };

  const Rule* rule_for(std::int32_t left, std::int32_t right) const;

  std::vector<std::string> bytes_;
  std::array<std::int32_t, 256> byte_ids_{};
  std::unordered_map<std::int64_t, Rule> rules_;
};

}  // namespace samples
