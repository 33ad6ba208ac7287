#include "hugging_face/names.h"

#include <sstream>

namespace samples::hugging_face {

std::string body_prefix(const DecoderConfig& config) {
  return config.is_gpt2() ? "transformer." : "model.";
}

std::string their_name(const DecoderConfig& config, const std::string& ours) {
  if (!config.is_gpt2()) return ours.starts_with("lm_head") ? ours : body_prefix(config) + ours;
  static const std::map<std::string, std::string> renamed{{"tokens", "wte"},
                                                          {"positions", "wpe"},
                                                          {"blocks", "h"},
                                                          {"norm1", "ln_1"},
                                                          {"attention", "attn"},
                                                          {"in_proj", "c_attn"},
                                                          {"in_proj_weight", "c_attn.weight"},
                                                          {"in_proj_bias", "c_attn.bias"},
                                                          {"out_proj", "c_proj"},
                                                          {"norm2", "ln_2"},
                                                          {"up", "mlp.c_fc"},
                                                          {"down", "mlp.c_proj"},
                                                          {"norm", "ln_f"}};
  std::string theirs = body_prefix(config);
  std::istringstream parts(ours);
  for (std::string part; std::getline(parts, part, '.');)
    theirs += (renamed.contains(part) ? renamed.at(part) : part) + (parts.eof() ? "" : ".");
  return theirs;
}

bool is_transposed(const DecoderConfig& config, const std::string& ours) {
  return config.is_gpt2() && ours.starts_with("blocks.") && ours.ends_with("weight") &&
         ours.find(".norm") == std::string::npos;
}

std::vector<std::string> projections(const DecoderConfig& config, std::int64_t block) {
  std::vector<std::string> paths{"attention.in_proj", "attention.out_proj", "up", "down"};
  if (!config.is_gpt2()) {
    paths = {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj",
             "mlp.gate_proj",    "mlp.up_proj",      "mlp.down_proj"};
  }
  for (std::string& path : paths)
    path = fmt::format("{}.{}.{}", config.is_gpt2() ? "blocks" : "layers", block, path);
  return paths;
}

}  // namespace samples::hugging_face
