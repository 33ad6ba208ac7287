#pragma once

#include <string>
#include <vector>

#include "models/decoder.h"

namespace samples::hugging_face {

/// The prefix of all of transformers' names except the head's. The names in a folder that was saved
/// without a head lack it.
std::string body_prefix(const DecoderConfig& config);
/// What transformers calls one of our modules or parameters.
std::string their_name(const DecoderConfig& config, const std::string& ours);
/// Whether transformers stores this parameter transposed. Its GPT-2 keeps the matrices of the
/// blocks as [in, out], and ours are [out, in].
bool is_transposed(const DecoderConfig& config, const std::string& ours);
/// Our paths of the linear layers in a block.
std::vector<std::string> projections(const DecoderConfig& config, std::int64_t block);

}  // namespace samples::hugging_face
