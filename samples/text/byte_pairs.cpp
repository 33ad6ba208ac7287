#include "text/byte_pairs.h"

#include <algorithm>
#include <queue>

#include "training/require.h"

namespace samples {
namespace {

/// Visible Latin-1 letters stand for themselves, and the other bytes for the letters from 256 on.
std::map<std::string, char> bytes_by_letter() {
  std::map<std::string, char> bytes;
  char32_t spare = 256;
  for (char32_t byte = 0; byte < 256; ++byte) {
    const bool visible = (byte > ' ' && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    const char32_t code = visible ? byte : spare++;
    // In UTF-8 each of them takes one byte or two.
    const std::string letter = code < 0x80 ? std::string{static_cast<char>(code)}
                                           : std::string{static_cast<char>(0xC0U | code >> 6U),
                                                         static_cast<char>(0x80U | (code & 0x3FU))};
    bytes[letter] = static_cast<char>(byte);
  }
  return bytes;
}

std::string bytes_spelt(const std::string& token, const std::string& source) {
  static const std::map<std::string, char> letters = bytes_by_letter();
  std::string bytes;
  for (std::size_t at = 0; at < token.size();) {
    const auto letter =
        letters.find(token.substr(at, static_cast<unsigned char>(token[at]) < 0x80 ? 1 : 2));
    require(letter != letters.end(), "{}: '{}' is not a token of a byte-level BPE", source, token);
    bytes += letter->second;
    at += letter->first.size();
  }
  return bytes;
}

std::int64_t key_of(std::int32_t left, std::int32_t right) {
  return std::int64_t{left} << 32 | right;
}

}  // namespace

BytePairs::BytePairs(const std::map<std::string, std::int64_t>& ids,
                     const std::vector<Merge>& merges, const std::string& source)
    : bytes_(ids.size()) {
  byte_ids_.fill(-1);
  for (const auto& [token, id] : ids) {
    require(id >= 0 && id < size() && bytes_[id].empty(),
            "{}: the id {} of '{}' is out of range or taken", source, id, token);
    bytes_[id] = bytes_spelt(token, source);
    if (bytes_[id].size() == 1)
      byte_ids_[static_cast<unsigned char>(bytes_[id][0])] = static_cast<std::int32_t>(id);
  }
  require(std::ranges::count(byte_ids_, -1) == 0, "{}: some bytes have no token", source);
  for (const auto& [left, right] : merges) {
    const auto id = [&](const std::string& token) {
      require(ids.contains(token), "{}: a merge needs the token '{}', which the vocabulary lacks",
              source, token);
      return static_cast<std::int32_t>(ids.at(token));
    };
    rules_.try_emplace(key_of(id(left), id(right)),
                       Rule{static_cast<std::int32_t>(rules_.size()), id(left + right)});
  }
}

std::int32_t BytePairs::id_of(const std::string& bytes) const {
  const auto found = std::ranges::find(bytes_, bytes);
  return found == bytes_.end() ? -1 : static_cast<std::int32_t>(found - bytes_.begin());
}

const BytePairs::Rule* BytePairs::rule_for(std::int32_t left, std::int32_t right) const {
  const auto found = rules_.find(key_of(left, right));
  return found == rules_.end() ? nullptr : &found->second;
}

// A linked list and a queue of possible merges, so that a very long word is not quadratic.
std::vector<std::int32_t> BytePairs::encode(std::string_view word) const {
  struct Piece {
    std::int32_t id;  // -1 once it has been merged into the one before
    std::int64_t previous;
    std::int64_t next;
  };
  const std::int64_t end = std::ssize(word);
  std::vector<Piece> pieces(end);
  for (std::int64_t i = 0; i < end; ++i)
    pieces[i] = {byte_ids_[static_cast<unsigned char>(word[i])], i - 1, i + 1};

  using Candidate = std::pair<std::int32_t, std::int64_t>;  // priority and place
  std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> queue;
  const auto rule_at = [&](std::int64_t i) {
    return i >= 0 && pieces[i].id >= 0 && pieces[i].next < end
               ? rule_for(pieces[i].id, pieces[pieces[i].next].id)
               : nullptr;
  };
  const auto consider = [&](std::int64_t i) {
    if (const Rule* rule = rule_at(i)) queue.emplace(rule->priority, i);
  };
  for (std::int64_t i = 0; i < end; ++i) consider(i);
  while (!queue.empty()) {
    const auto [priority, i] = queue.top();
    queue.pop();
    const Rule* rule = rule_at(i);
    if (rule == nullptr || rule->priority != priority) continue;  // a neighbour has changed since
    Piece& absorbed = pieces[pieces[i].next];
    pieces[i] = {rule->result, pieces[i].previous, absorbed.next};
    absorbed.id = -1;
    if (pieces[i].next < end) pieces[pieces[i].next].previous = i;
    consider(pieces[i].previous);
    consider(i);
  }

  std::vector<std::int32_t> ids;
  for (std::int64_t i = 0; i < end; i = pieces[i].next) ids.push_back(pieces[i].id);
  return ids;
}

}  // namespace samples
