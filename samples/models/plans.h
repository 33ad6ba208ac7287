#pragma once

#include <optional>

#include "models/decoder.h"

namespace samples {

using DistributedDecoder = sg::training::Distributed<Decoder>;

/// How a family is divided: its layers among `tp` ranks and a pipeline's stages, and its positions.
sg::training::ModelPlan plan_for(const DecoderConfig& config, std::int64_t tp);

/// The model that `config` describes, under a layout. With `lora` it is frozen and has adapters.
DistributedDecoder distribute_decoder(const sg::training::Layout& layout,
                                      const sg::dist::ProcessGroup& world,
                                      const DecoderConfig& config,
                                      const std::optional<sg::nn::LoraOptions>& lora = {});

}  // namespace samples
