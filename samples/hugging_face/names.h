#pragma once

#include <string>
#include <vector>

#include "models/decoder.h"

namespace samples::hugging_face {

/// What comes before every name but the head's. A folder saved without a head lacks it.
std::string body_prefix(const DecoderConfig& config);
/// What transformers calls one of our modules or parameters.
std::string their_name(const DecoderConfig& config, const std::string& ours);
/// GPT-2 stores the matrices of its blocks as [in, out].
bool is_transposed(const DecoderConfig& config, const std::string& ours);
/// Our paths of the linear layers in a block.
std::vector<std::string> projections(const DecoderConfig& config, std::int64_t block);

}  // namespace samples::hugging_face
