#pragma once

#include <optional>

#include "text/chat_format.h"
#include "text/encoder.h"

namespace samples {

struct Message {
  std::string role;  ///< system, user or assistant
  std::string content;
  std::optional<std::string> reasoning = {};
};

/// Ids, and for each whether the model is to learn it.
struct MarkedIds {
  std::vector<std::int32_t> ids;
  std::vector<bool> learned;
};

/// Gives conversations the ids that transformers' apply_chat_template gives them.
class ChatTemplate {
 public:
  /// Refuses a template that is neither ChatML nor Llama 3's.
  ChatTemplate(const std::filesystem::path& folder, const Tokenizer& tokenizer);

  /// The ids of a conversation of one user's turn, up to where the assistant's answer starts.
  std::vector<std::int32_t> prompt(const std::string& user_text) const;
  std::int32_t end_of_turn() const { return end_of_turn_; }
  /// Marks as learned the assistant's words and their end marks, from message `first_learned` on.
  /// `encoder` must have been made from this template's tokenizer.
  MarkedIds encode(const std::vector<Message>& messages, std::size_t first_learned,
                   TextEncoder& encoder, const std::string& source) const;

 private:
  std::vector<std::string> turns(const std::vector<Message>& messages) const;

  ChatFormat format_;
  Tokenizer tokenizer_;
  std::int32_t end_of_turn_ = 0;
};

}  // namespace samples
