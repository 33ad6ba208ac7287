#pragma once

#include <optional>

#include "models/decoder.h"

namespace samples {

using DistributedDecoder = sg::training::Distributed<Decoder>;

/// Says how the model of `config` is divided: which weights `tp` tensor-parallel ranks split, where
/// a pipeline may cut it, and from which module on the positions are split.
sg::training::ModelPlan plan_for(const DecoderConfig& config, std::int64_t tp);

/// Builds the model that `config` describes, and divides it as `layout` says. With `lora`, its
/// weights are frozen and it has adapters.
DistributedDecoder distribute_decoder(const sg::training::Layout& layout,
                                      const sg::dist::ProcessGroup& world,
                                      const DecoderConfig& config,
                                      const std::optional<sg::nn::LoraOptions>& lora = {});

}  // namespace samples
