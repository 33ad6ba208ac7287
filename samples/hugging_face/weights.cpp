#include "hugging_face/weights.h"

#include "hugging_face/config.h"
#include "hugging_face/draft.h"
#include "hugging_face/names.h"
#include "hugging_face/stored_tensors.h"
#include "text/files.h"

namespace samples::hugging_face {
namespace {

namespace fs = std::filesystem;

StoredTensors open_weights(const fs::path& folder, const DecoderConfig& config) {
  StoredTensors stored(folder, "model", body_prefix(config), "config.json");
  // Old versions of transformers saved these constants too.
  for (const char* end : {".attn.bias", ".attn.masked_bias", "rotary_emb.inv_freq"})
    stored.ignore_all_ending_in(end);
  return stored;
}

std::string embedding_name(const DecoderConfig& config) {
  return their_name(config, config.is_gpt2() ? "tokens.weight" : "embed_tokens.weight");
}

sg::nn::NamedTensors without_adapters(const Decoder& model) {
  sg::nn::NamedTensors weights = model.named_parameters();
  std::erase_if(weights, [](const auto& named) {
    return named.first.ends_with("lora_a") || named.first.ends_with("lora_b");
  });
  return weights;
}

/// The list includes SentencePiece's tokenizer.model, which we cannot read but other programs can.
std::vector<std::string> tokenizer_files() {
  std::vector<std::string> names(Tokenizer::file_names.begin(), Tokenizer::file_names.end());
  names.emplace_back("tokenizer.model");
  return names;
}

/// The files that an export copies from the folder `tokenizer_from`.
std::vector<std::string> companion_files() {
  std::vector<std::string> names = tokenizer_files();
  names.emplace_back("generation_config.json");
  return names;
}

}  // namespace

bool is_model_file(const fs::path& folder, const fs::path& file) {
  const std::string name = file.filename();
  const bool has_such_a_name = name.find(".safetensors") != std::string::npos ||
                               name == "config.json" || name == "adapter_config.json" ||
                               std::ranges::count(companion_files(), name) > 0;
  return has_such_a_name &&
         weakly_canonical(absolute(folder) / name) == weakly_canonical(absolute(file));
}

void check_main_shapes(const fs::path& folder, const DecoderConfig& config) {
  const StoredTensors stored = open_weights(folder, config);
  const bool has_only_the_head =
      config.tied && !stored.contains(embedding_name(config)) && stored.contains("lm_head.weight");
  stored.expect(has_only_the_head ? "lm_head.weight" : embedding_name(config),
                {config.vocab, config.width});
  const std::string last = projections(config, config.layers - 1).back() + ".weight";
  if (config.is_gpt2()) {
    stored.expect(their_name(config, "positions.weight"), {config.positions, config.width});
    stored.expect(their_name(config, last), {config.hidden(), config.width});
  } else {
    stored.expect(their_name(config, last), {config.width, config.hidden()});
    stored.expect("model.layers.0.self_attn.q_proj.weight",
                  {config.heads * config.head_size(), config.width});
  }
}

void load_weights(const fs::path& folder, const Decoder& model) {
  const DecoderConfig& config = model.config;
  StoredTensors stored = open_weights(folder, config);
  if (config.tied) stored.tie("lm_head.weight", embedding_name(config));
  for (const auto& [name, parameter] : without_adapters(model))
    stored.load(their_name(config, name), parameter, is_transposed(config, name));
  stored.expect_all_taken();
}

void Export::prepare(const DecoderConfig& config, bool on_bytes) const {
  require(!fs::exists(folder / "model.safetensors.index.json"),
          "{} holds weights in several files, which would be taken for the new ones; export "
          "to another folder",
          folder.string());
  require(!fs::exists(folder / "adapter_config.json"),
          "{} holds an adapter, which transformers would add to the new weights; export to another "
          "folder",
          folder.string());
  require(!on_bytes || !Tokenizer::is_in(folder),
          "{} holds a tokenizer, but this model is trained on bytes; export to another folder",
          folder.string());
  prepare_folder(folder, static_cast<double>(element_size(dtype)) * config.weights());
}

void Export::write(const Decoder& model, const sg::dist::ProcessGroup& world) const {
  const DecoderConfig& config = model.config;
  std::map<const void*, sg::nn::Adapter> adapters;
  for (const sg::nn::Adapter& adapter : sg::nn::adapters_of(model))
    adapters[sg::sharding::identity(adapter.weight)] = adapter;

  Draft draft{.tensor_file = "model.safetensors", .dtype = dtype};
  for (const auto& [name, parameter] : without_adapters(model)) {
    const bool transposed = is_transposed(config, name);
    sg::Shape shape = parameter.full_shape();
    if (transposed) std::swap(shape[0], shape[1]);
    draft.tensors[their_name(config, name)] = {
        shape, [&adapters, transposed, weight = parameter] {
          const auto adapter = adapters.find(sg::sharding::identity(weight));
          const sg::Tensor whole =
              adapter == adapters.end() ? weight.full_tensor() : adapter->second.merged_weight();
          return transposed ? whole.transpose(0, 1) : whole;
        }};
  }
  if (!tokenizer_from.empty()) draft.outdated = tokenizer_files();
  draft.write_others = [&](const fs::path& staging) {
    sg::write_file_atomically(staging / "config.json", config_text(config, dtype, end_of_text));
    if (tokenizer_from.empty()) return;
    for (const std::string& name : companion_files()) {
      const fs::path file = tokenizer_from / name;
      if (exists(file))
        sg::write_file_atomically(staging / name,
                                  name.ends_with(".model") ? read_file(file) : read_text(file));
    }
  };
  publish(folder, draft, world);
}

}  // namespace samples::hugging_face
