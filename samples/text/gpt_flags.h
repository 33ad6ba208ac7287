#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "models/decoder.h"

namespace samples {

/// The command line of train_gpt.
struct GptFlags {
  std::vector<std::string> data;
  std::string tokenizer;
  std::string data_format = "text";
  double val_fraction = 0.1;
  std::int64_t context = 64;
  bool no_shuffle = false;

  DecoderConfig model;
  bool half_residual = false;
  std::string init;
  std::string export_to;
  std::string export_dtype = "fp32";

  std::int64_t lora_rank = 0;
  double lora_alpha = 0;
  double lora_dropout = 0;
  std::vector<std::string> lora_targets;
  std::string adapter;
  std::string export_adapter;

  std::string optimizer = "adamw";
  std::int64_t steps = 2000;
  std::int64_t warmup = 100;
  double lr = 1e-3;
  double min_lr = 1e-4;
  double beta1 = 0.9;
  double beta2 = 0.99;
  double weight_decay = 0.1;
  double clip = 1;

  std::int64_t sample = 300;
  sg::training::Settings training{.batch = 12};

  /// Returns an exit status if the program should stop.
  std::optional<int> parse(int argc, char** argv);
  /// Whether the flag was on the command line. It is recorded only for the flags where leaving them
  /// out differs from giving their default value.
  bool given(const std::string& flag) const { return given_flags.contains(flag); }
  bool is_chat() const { return data_format == "chat"; }

  std::set<std::string> given_flags;
};

}  // namespace samples
