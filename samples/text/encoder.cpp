#include "text/encoder.h"

#include <algorithm>

#include "text/tokenizer_rules.h"
#include "text/unicode.h"
#include "training/require.h"

namespace samples {

/// One step from text to ids. It gets pieces of text, each in any number of parts. It passes on
/// only what no later part can change, and holds back the rest.
class EncoderStage {
 public:
  virtual ~EncoderStage() = default;

  void take(std::string_view part, bool ends) {
    if (held_.empty()) {
      const std::size_t used = pass_on(part, ends);
      if (used < part.size()) held_ = part.substr(used);
    } else {
      held_ += part;
      if (!ends && held_.size() < 2 * undecided_) return;  // else a long word takes quadratic time
      held_.erase(0, pass_on(held_, ends));
    }
    undecided_ = held_.size();
  }

 private:
  /// Passes text to the next stage, and returns how many bytes it has used. If the piece `ends`,
  /// that is all of them.
  virtual std::size_t pass_on(std::string_view text, bool ends) = 0;

  std::string held_;
  std::size_t undecided_ = 0;
};

namespace {

using Ids = std::vector<std::int32_t>;

/// Lets through whole letters of valid UTF-8.
class Utf8Stage : public EncoderStage {
 public:
  Utf8Stage(EncoderStage& next, const std::string& source) : next_(next), source_(source) {}

 private:
  std::size_t pass_on(std::string_view text, bool ends) override {
    const std::size_t valid = valid_utf8_length(text);
    require(text.size() - valid <= (ends ? 0 : 3), "{} is not valid UTF-8 near byte {}", source_,
            offset_ + valid);
    offset_ = ends ? 0 : offset_ + valid;
    next_.take(text.substr(0, valid), ends);
    return valid;
  }

  EncoderStage& next_;
  const std::string& source_;
  std::size_t offset_ = 0;
};

class AddedTokenStage : public EncoderStage {
 public:
  AddedTokenStage(EncoderStage& next, const AddedTokens& tokens, Ids& ids)
      : next_(next), tokens_(tokens), ids_(ids) {}

 private:
  std::size_t pass_on(std::string_view text, bool ends) override {
    for (std::size_t done = 0;;) {
      const auto [start, token] = tokens_.find(text.substr(done), ends);
      std::string_view gap = text.substr(done, start);
      if (token != nullptr ? token->lstrip : !ends && tokens_.any_lstrip()) gap = trim_end(gap);
      const std::string_view kept = stripping_ ? trim_start(gap) : gap;
      next_.take(kept, token != nullptr || ends);
      if (token == nullptr) {
        stripping_ = stripping_ && kept.empty() && !ends;
        return done + gap.size();
      }
      ids_.push_back(token->id);
      stripping_ = token->rstrip;
      done += start + token->text.size();
    }
  }

  EncoderStage& next_;
  const AddedTokens& tokens_;
  Ids& ids_;
  bool stripping_ = false;
};

class NfcStage : public EncoderStage {
 public:
  explicit NfcStage(EncoderStage& next) : next_(next) {}

 private:
  std::size_t pass_on(std::string_view text, bool ends) override {
    if (!ends) text = text.substr(0, last_nfc_boundary(text));
    next_.take(to_nfc(text), ends);
    return text.size();
  }

  EncoderStage& next_;
};

class SplitStage : public EncoderStage {
 public:
  SplitStage(EncoderStage& next, const TokenizerRules::Split& split)
      : next_(next), split_(split), finder_(split.pattern) {}

 private:
  std::size_t pass_on(std::string_view text, bool ends) override {
    for (std::size_t done = 0;;) {
      const std::string_view rest = text.substr(done);
      const auto [start, end] =
          rest.empty() ? SplitPattern::Finder::Match{0, 0} : finder_.find(rest, ends);
      const bool found = end > start;
      if (split_.keeps_gaps && (start > 0 || in_gap_)) {
        in_gap_ = !found && !ends;
        next_.take(rest.substr(0, start), !in_gap_);
      }
      if (!found) return done + start;
      if (split_.keeps_matches) next_.take(rest.substr(start, end - start), true);
      done += end;
    }
  }

  EncoderStage& next_;
  const TokenizerRules::Split& split_;
  SplitPattern::Finder finder_;
  bool in_gap_ = false;
};

class PrefixSpaceStage : public EncoderStage {
 public:
  explicit PrefixSpaceStage(EncoderStage& next) : next_(next) {}

 private:
  std::size_t pass_on(std::string_view text, bool ends) override {
    if (at_start_ && !text.empty() && text[0] != ' ') {
      next_.take(std::string(" ").append(text), ends);
    } else {
      next_.take(text, ends);
    }
    at_start_ = ends || (at_start_ && text.empty());
    return text.size();
  }

  EncoderStage& next_;
  bool at_start_ = true;
};

/// The final stage, which turns words into ids. It caches the ids of short words in a hash table,
/// where a new word replaces the word that had its slot.
class WordStage : public EncoderStage {
 public:
  WordStage(const BytePairs& pairs, Ids& ids) : pairs_(pairs), ids_(ids) {}

 private:
  struct alignas(64) Known {
    std::uint8_t length = 0;
    std::uint8_t count = 0;
    std::array<char, 22> word{};
    std::array<std::int32_t, 10> ids{};
  };
  static constexpr std::size_t places = 1U << 15U;

  std::size_t pass_on(std::string_view word, bool ends) override {
    if (!ends || word.empty()) return 0;
    Known& known = known_[WordHash()(word) % places];
    if (word == std::string_view(known.word.data(), known.length)) {
      for (int i = 0; i < known.count; ++i) ids_.push_back(known.ids[i]);
      return word.size();
    }
    const std::size_t first = ids_.size();
    pairs_.encode(word, ids_);
    if (word.size() <= known.word.size() && ids_.size() - first <= known.ids.size()) {
      known.length = word.copy(known.word.data(), word.size());
      known.count = ids_.size() - first;
      std::copy_n(ids_.data() + first, known.count, known.ids.begin());
    }
    return word.size();
  }

  const BytePairs& pairs_;
  Ids& ids_;
  std::vector<Known> known_{places};
};

template <class Stage>
void put_in_front(std::vector<std::unique_ptr<EncoderStage>>& stages, auto&... arguments) {
  stages.push_back(std::make_unique<Stage>(*stages.back(), arguments...));
}

}  // namespace

TextEncoder::TextEncoder(Tokenizer tokenizer) : tokenizer_(std::move(tokenizer)) {
  if (tokenizer_.is_bytes()) return;
  const TokenizerRules& rules = *tokenizer_.rules_;
  stages_.push_back(std::make_unique<WordStage>(*rules.pairs, ids_));
  if (rules.last_split) put_in_front<SplitStage>(stages_, *rules.last_split);
  if (rules.prefix_space) put_in_front<PrefixSpaceStage>(stages_);
  for (auto split = rules.splits.rbegin(); split != rules.splits.rend(); ++split)
    put_in_front<SplitStage>(stages_, *split);
  if (!rules.normalized_tokens.empty())
    put_in_front<AddedTokenStage>(stages_, rules.normalized_tokens, ids_);
  if (rules.nfc) put_in_front<NfcStage>(stages_);
  if (!rules.raw_tokens.empty()) put_in_front<AddedTokenStage>(stages_, rules.raw_tokens, ids_);
  put_in_front<Utf8Stage>(stages_, source_);
}

TextEncoder::~TextEncoder() = default;

Ids TextEncoder::encode(std::string_view part, const std::string& source, bool ends) {
  source_ = source;
  if (tokenizer_.is_bytes()) {
    for (const unsigned char byte : part) ids_.push_back(byte);
  } else {
    stages_.back()->take(part, ends);
  }
  return std::exchange(ids_, {});
}

}  // namespace samples
