#include "models/plans.h"

#include "models/gpt.h"
#include "models/llama.h"

namespace samples {
namespace {

using enum sg::dist::TensorSplit;

sg::training::ModelPlan gpt_plan() {
  return {.tensor = {{"tokens", vocabulary},
                     {"blocks.*.attention", heads},
                     {"blocks.*.up", columns},
                     {"blocks.*.down", rows}},
          .pipeline = {.before = {"tokens", "positions"},
                       .blocks = "blocks",
                       .after = {"norm", "tokens"}},
          .sequence = {.after = {"tokens"}}};
}

sg::training::ModelPlan llama_plan(const DecoderConfig& config, std::int64_t tp) {
  require(config.heads % tp == 0, "--tp {} does not divide the {} heads", tp, config.heads);
  sg::dist::TensorPlan tensor{
      {"embed_tokens", vocabulary},        {"layers.*.self_attn.q_proj", columns},
      {"layers.*.self_attn.o_proj", rows}, {"layers.*.mlp.gate_proj", columns},
      {"layers.*.mlp.up_proj", columns},   {"layers.*.mlp.down_proj", rows}};
  // If `tp` does not divide the heads of keys and values, their projections stay whole, and every
  // rank computes all of those heads.
  if (config.key_heads() % tp == 0) {
    tensor.emplace_back("layers.*.self_attn.k_proj", columns);
    tensor.emplace_back("layers.*.self_attn.v_proj", columns);
  }
  if (!config.tied) tensor.emplace_back("lm_head", vocabulary);
  return {.tensor = tensor,
          .pipeline = {.before = {"embed_tokens"},
                       .blocks = "layers",
                       .after = {"norm", config.tied ? "embed_tokens" : "lm_head"}},
          .sequence = {.after = {"embed_tokens"}}};
}

}  // namespace

sg::training::ModelPlan plan_for(const DecoderConfig& config, std::int64_t tp) {
  return config.is_gpt2() ? gpt_plan() : llama_plan(config, tp);
}

DistributedDecoder distribute_decoder(const sg::training::Layout& layout,
                                      const sg::dist::ProcessGroup& world,
                                      const DecoderConfig& config,
                                      const std::optional<sg::nn::LoraOptions>& lora) {
  const auto make = [&] {
    const std::shared_ptr<Decoder> model =
        config.is_gpt2() ? std::shared_ptr<Decoder>(std::make_shared<Gpt>(config))
                         : std::make_shared<Llama>(config);
    if (lora) sg::nn::add_lora(*model, *lora);
    return sg::nn::Handle<Decoder>(model);
  };
  return sg::training::distribute(layout, world, make, plan_for(config, layout.tp));
}

}  // namespace samples
