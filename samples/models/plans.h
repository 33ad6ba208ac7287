#pragma once

#include <optional>

#include "models/decoder.h"

namespace samples {

using DistributedDecoder = sg::training::Distributed<Decoder>;

/// How a family's layers are divided among `tp` ranks, and among the stages of a pipeline.
sg::training::ModelPlan plan_for(const DecoderConfig& config, std::int64_t tp);

/// The model that `config` describes, under a layout. With `lora` it is frozen and has adapters.
DistributedDecoder distribute_decoder(const sg::training::Layout& layout,
                                      const sg::dist::ProcessGroup& world,
                                      const DecoderConfig& config,
                                      const std::optional<sg::nn::LoraOptions>& lora = {});

}  // namespace samples
