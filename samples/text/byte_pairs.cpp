#include "text/byte_pairs.h"

#include <algorithm>
#include <bit>
#include <optional>

#include "training/require.h"

namespace samples {
namespace {

constexpr unsigned spelling_letters = 324;

/// For each letter of GPT-2's spelling, the byte that it stands for, or -1. Visible Latin-1 letters
/// stand for themselves, and the letters from 256 on stand for the remaining bytes.
constexpr std::array<int, spelling_letters> bytes_by_letter() {
  std::array<int, spelling_letters> bytes{};
  bytes.fill(-1);
  for (int byte = 0, spare = 256; byte < 256; ++byte) {
    const bool visible = (byte > ' ' && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    bytes[visible ? byte : spare++] = byte;
  }
  return bytes;
}

/// The bytes that a token's letters stand for. It returns nothing if the token has a letter outside
/// GPT-2's spelling, as a special token may.
std::optional<std::string> bytes_spelt(const std::string& token) {
  static constexpr std::array letters = bytes_by_letter();
  std::string bytes;
  for (std::size_t at = 0; at < token.size(); ++at) {
    unsigned code = static_cast<unsigned char>(token[at]);
    // In UTF-8, each letter of GPT-2's spelling takes one byte or two.
    if (code >= 0x80) code = (code & 0x3FU) << 6U | (token[++at] & 0x3FU);
    if (code >= letters.size() || letters[code] < 0) return std::nullopt;
    bytes += static_cast<char>(letters[code]);
  }
  return bytes;
}

std::size_t hash_of(std::int32_t left, std::int32_t right) {
  return (static_cast<std::uint64_t>(left) << 24U | right) * 0x9E3779B97F4A7C15U >> 36U;
}

}  // namespace

BytePairs::BytePairs(const WordMap<std::int32_t>& ids, const std::vector<Merge>& merges,
                     Options options, const std::string& source)
    : options_(options), rules_(std::bit_ceil(2 * merges.size() + 1)), hashes_(8 * rules_.size()) {
  byte_ids_.fill(-1);
  for (const auto& [token, id] : ids) {
    if (id >= size()) bytes_.resize(id + 1);
    require(!token.empty() && bytes_[id].empty(), "{}: the token '{}' is empty, or its id {} taken",
            source, token, id);
    const std::optional<std::string> bytes = bytes_spelt(token);
    bytes_[id] = bytes.value_or(token);
    if (bytes && bytes->size() == 1) byte_ids_[static_cast<unsigned char>(bytes->front())] = id;
    if (bytes && options.ignore_merges) whole_words_[*bytes] = id;
  }
  const auto id_of = [&](const std::string& token) {
    const auto found = ids.find(token);
    require(found != ids.end(), "{}: a merge needs the token '{}', which the vocabulary lacks",
            source, token);
    return found->second;
  };
  for (std::int32_t priority = 0; const auto& [left, right] : merges) {
    const Rule rule{id_of(left), id_of(right), priority++, id_of(left + right)};
    rules_[slot_of(rule.left, rule.right)] = rule;  // of two equal merges, the later one counts
    hashes_[hash_of(rule.left, rule.right) & (hashes_.size() - 1)] = true;
    seams_.set(seam_of(rule.left, rule.right));
  }
}

bool BytePairs::has_every_byte() const { return std::ranges::min(byte_ids_) >= 0; }

std::size_t BytePairs::slot_of(std::int32_t left, std::int32_t right) const {
  for (std::size_t slot = hash_of(left, right);; ++slot) {
    slot &= rules_.size() - 1;
    const Rule& rule = rules_[slot];
    if (rule.left < 0 || (rule.left == left && rule.right == right)) return slot;
  }
}

std::size_t BytePairs::seam_of(std::int32_t left, std::int32_t right) const {
  return 256 * static_cast<unsigned char>(bytes_[left].back()) +
         static_cast<unsigned char>(bytes_[right].front());
}

void BytePairs::encode(std::string_view word, std::vector<std::int32_t>& ids) const {
  if (const auto whole = whole_words_.find(word); whole != whole_words_.end()) {
    ids.push_back(whole->second);
    return;
  }
  std::size_t first = ids.size();
  bool after_unknown = false;
  for (const unsigned char byte : word) {
    const bool unknown = byte_ids_[byte] < 0;
    const bool fused = std::exchange(after_unknown, unknown) && unknown && options_.fuse_unknown;
    const std::int32_t id = unknown ? options_.unknown : byte_ids_[byte];
    if (id < 0 || fused) continue;
    // No merge can join these two bytes, so the ids before them are merged now. Several short runs
    // are quicker to merge than one long run.
    if (ids.size() > first && !seams_[seam_of(ids.back(), id)]) {
      merge(ids, first);
      first = ids.size();
    }
    ids.push_back(id);
  }
  merge(ids, first);
}

// The tokens form a linked list, and the possible merges wait in a priority queue. So the time for
// a very long word does not grow with the square of its length.
void BytePairs::merge(std::vector<std::int32_t>& ids, std::size_t first) const {
  if (ids.size() < first + 2) return;
  require(ids.size() - first < 1U << 31U, "the text has a word of more than 2 GiB");
  struct Piece {
    std::int32_t id;  // -1 once it has been merged into the one before
    std::int32_t previous;
    std::int32_t next;
    const Rule* rule;  // the rule that merges it with the next piece, if any
  };
  // Kept between calls, since most words are too short to pay for an allocation.
  thread_local std::vector<Piece> kept_pieces;
  thread_local std::vector<std::uint64_t> kept_queue;
  std::vector<Piece>& pieces = kept_pieces;
  // A rule's priority in the high half, and a piece's index in the low half.
  std::vector<std::uint64_t>& queue = kept_queue;
  const auto end = static_cast<std::int32_t>(ids.size() - first);
  pieces.resize(end);
  for (std::int32_t i = 0; i < end; ++i) pieces[i] = {ids[first + i], i - 1, i + 1, nullptr};

  const auto consider = [&](std::int32_t i) {
    Piece& piece = pieces[i];
    piece.rule = nullptr;
    if (piece.next == end) return;
    const std::int32_t right = pieces[piece.next].id;
    if (!hashes_[hash_of(piece.id, right) & (hashes_.size() - 1)]) return;
    const Rule& rule = rules_[slot_of(piece.id, right)];
    if (rule.left < 0) return;
    piece.rule = &rule;
    queue.push_back(static_cast<std::uint64_t>(rule.priority) << 32U | i);
    std::ranges::push_heap(queue, std::greater());
  };
  for (std::int32_t i = 0; i < end; ++i) consider(i);
  while (!queue.empty()) {
    std::ranges::pop_heap(queue, std::greater());
    const auto priority = static_cast<std::int32_t>(queue.back() >> 32U);
    const auto i = static_cast<std::int32_t>(queue.back());
    queue.pop_back();
    Piece& piece = pieces[i];
    // Skip an entry if its piece, or the next one, has been merged since it was queued.
    if (piece.id < 0 || piece.rule == nullptr || piece.rule->priority != priority) continue;
    pieces[piece.next].id = -1;
    piece.id = piece.rule->result;
    piece.next = pieces[piece.next].next;
    if (piece.next < end) pieces[piece.next].previous = i;
    if (piece.previous >= 0) consider(piece.previous);
    consider(i);
  }

  ids.resize(first);
  for (std::int32_t i = 0; i < end; i = pieces[i].next) ids.push_back(pieces[i].id);
}

}  // namespace samples
