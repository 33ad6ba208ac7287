#include "models/hugging_face.h"

#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <nlohmann/json.hpp>
#include <set>

#include "text/files.h"

namespace samples::hugging_face {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

struct Weight {
  std::string name;
  sg::Tensor parameter;
  bool transposed = false;  // GPT-2 stores its linear layers as [in, out]

  sg::Tensor flip(const sg::Tensor& tensor) const {
    return transposed ? tensor.transpose(0, 1) : tensor;
  }
};

std::vector<Weight> weights_of(const Gpt& model) {
  std::vector<Weight> weights{{"wte.weight", model.tokens->weight},
                              {"wpe.weight", model.positions->weight}};
  const auto add = [&](const std::string& name, const sg::Tensor& weight, const sg::Tensor& bias) {
    weights.push_back({name + ".weight", weight, weight.dim() == 2});
    weights.push_back({name + ".bias", bias});
  };
  for (std::int64_t layer = 0; layer < model.blocks->size(); ++layer) {
    const GptBlock& block = *(*model.blocks)[layer];
    const std::string prefix = fmt::format("h.{}.", layer);
    add(prefix + "ln_1", block.norm1->weight, block.norm1->bias);
    add(prefix + "attn.c_attn", block.attention->in_proj_weight, block.attention->in_proj_bias);
    add(prefix + "attn.c_proj", block.attention->out_proj->weight, block.attention->out_proj->bias);
    add(prefix + "ln_2", block.norm2->weight, block.norm2->bias);
    add(prefix + "mlp.c_fc", block.up->weight, block.up->bias);
    add(prefix + "mlp.c_proj", block.down->weight, block.down->bias);
  }
  add("ln_f", model.norm->weight, model.norm->bias);
  return weights;
}

/// A folder's tensors, by their names without the prefix that some folders have.
class StoredWeights {
 public:
  explicit StoredWeights(fs::path folder) : folder_(std::move(folder)) {
    for (const std::string& name : file_names()) {
      const sg::SafetensorsFile file(folder_ / name);
      for (const std::string& key : file.keys()) {
        const std::string bare = key.starts_with(prefix) ? key.substr(prefix.size()) : key;
        const bool old_mask = key.ends_with(".attn.bias") || key.ends_with(".attn.masked_bias");
        require(old_mask || entries_.try_emplace(bare, file, key).second, "{} has {} twice",
                folder_.string(), bare);
      }
    }
    // The head is the embedding, and a folder may have either name or both.
    if (auto head = entries_.extract("lm_head.weight");
        head && !entries_.try_emplace("wte.weight", head.mapped()).second)
      second_head_ = head.mapped();
  }

  void expect_tied_head() const {
    if (!second_head_) return;
    const auto& [file, key] = entries_.at("wte.weight");
    const sg::Tensor embedding = file.read(key);
    const sg::Tensor head = second_head_->first.read(second_head_->second);
    require(head.shape() == embedding.shape() && all(head == embedding).item<bool>(),
            "{}: lm_head.weight differs from {}, but only a tied head is supported",
            folder_.string(), key);
  }

  void expect(const std::string& name, const sg::Shape& shape) const {
    require(entries_.contains(name), "{} has no tensor '{}{}'", folder_.string(), prefix, name);
    const auto& [file, key] = entries_.at(name);
    require(file.shape(key) == shape, "{}: {} is {}, but config.json needs {}", folder_.string(),
            key, to_string(file.shape(key)), to_string(shape));
  }

  sg::Tensor take(const std::string& name, const sg::Shape& shape) {
    expect(name, shape);
    const auto [file, key] = entries_.extract(name).mapped();
    sg::Tensor values = file.read(key);
    require(is_floating_point(values.dtype()), "{}: {} is {}, not floating-point", folder_.string(),
            key, to_string(values.dtype()));
    return values;
  }

  void expect_all_taken() const {
    for (const auto& [name, entry] : entries_)
      require(false, "{}: {} has no place in the model that config.json describes",
              folder_.string(), entry.second);
  }

  static constexpr std::string_view prefix = "transformer.";

 private:
  std::set<std::string> file_names() const {
    const fs::path index = folder_ / "model.safetensors.index.json";
    if (fs::exists(folder_ / "model.safetensors") || !fs::exists(index)) {
      require(
          fs::exists(folder_ / "model.safetensors") || !fs::exists(folder_ / "pytorch_model.bin"),
          "{} has only pytorch_model.bin; download model.safetensors too", folder_.string());
      return {"model.safetensors"};
    }
    const Json files = read_json(index).value("weight_map", Json());
    require(files.is_object(), "{} has no weight_map", index.string());
    std::set<std::string> names;
    for (const Json& name : files) {
      require(name.is_string() && !fs::path(name.get<std::string>()).has_parent_path(),
              "{}: {} is not the name of a file beside it", index.string(), name.dump());
      names.insert(name.get<std::string>());
    }
    return names;
  }

  fs::path folder_;
  using Entry = std::pair<sg::SafetensorsFile, std::string>;  // and its key there
  std::map<std::string, Entry> entries_;
  std::optional<Entry> second_head_;
};

/// Settings that would make it another model than ours. An absent one has the first value listed.
void check_architecture(const Json& config, const fs::path& path) {
  const std::vector<std::pair<const char*, std::vector<Json>>> supported{
      {"model_type", {"gpt2"}},
      {"activation_function", {"gelu_new", "gelu_pytorch_tanh", "gelu_fast"}},
      {"scale_attn_weights", {true}},
      {"scale_attn_by_inverse_layer_idx", {false}},
      {"add_cross_attention", {false}},
      {"tie_word_embeddings", {true}}};
  for (const Json& name : config.value("architectures", Json())) {
    require(name == "GPT2LMHeadModel" || name == "GPT2Model",
            "{}: the architecture is {}, but only GPT2LMHeadModel is supported", path.string(),
            name.dump());
  }
  for (const auto& [key, values] : supported) {
    const Json value = config.value(key, values[0]);
    require(std::ranges::count(values, value) > 0, "{}: {} is {}, but only {} is supported",
            path.string(), key, value.dump(), values[0].dump());
  }
}

void prepare_folder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  require(!error, "cannot create {}: {}", folder.string(), error.message());
  const bool writable = access(folder.c_str(), W_OK | X_OK) == 0;
  require(writable, "cannot write to {}: {}", folder.string(), std::strerror(errno));
}

/// Files that move into a folder only once all of them have been written.
class Draft {
 public:
  explicit Draft(const fs::path& folder) : path_(folder / ".export.partial") {
    fs::remove_all(path_);  // of a run that was killed
    prepare_folder(path_);
  }
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  const fs::path& path() const { return path_; }
  /// Replaces the folder's file of that name, or removes it if the draft has none.
  void move_in(const char* name) const {
    const fs::path target = path_.parent_path() / name;
    if (exists(path_ / name)) {
      fs::rename(path_ / name, target);
    } else {
      fs::remove(target);
    }
  }

 private:
  fs::path path_;
};

}  // namespace

bool is_model_file(const fs::path& folder, const fs::path& file) {
  const std::string name = file.filename();
  const bool has_such_a_name = name.find(".safetensors") != std::string::npos ||
                               name == "config.json" ||
                               std::ranges::count(Tokenizer::file_names, name) > 0;
  return has_such_a_name &&
         weakly_canonical(absolute(folder) / name) == weakly_canonical(absolute(file));
}

GptConfig read_config(const fs::path& folder, GptConfig config) {
  const fs::path path = folder / "config.json";
  require(exists(path) || !is_directory(folder) || sg::dist::Checkpoint::list(folder).empty(),
          "{} holds a run's checkpoints; --resume continues it, and --export then writes a model",
          folder.string());
  const Json json = read_json(path);
  check_architecture(json, path);

  // The defaults are those of the published 124M model.
  const auto size = [&](const char* key, std::int64_t absent) {
    const Json value = json.value(key, Json());
    if (value.is_null()) return absent;
    require(value.is_number_integer() && value > 0 && value < 1 << 24,
            "{}: {} must be a positive whole number below 2^24, got {}", path.string(), key,
            value.dump());
    return value.get<std::int64_t>();
  };
  config.vocab = size("vocab_size", 50257);
  config.positions = size("n_positions", 1024);
  config.layers = size("n_layer", 12);
  config.heads = size("n_head", 12);
  config.width = size("n_embd", 768);
  config.feed_forward = size("n_inner", 0);
  const Json eps = json.value("layer_norm_epsilon", Json(1e-5));
  require(eps.is_number() && eps >= 0,
          "{}: layer_norm_epsilon must be a number, at least 0, got {}", path.string(), eps.dump());
  config.norm_eps = eps.get<double>();

  // Checked before anything is built on the configuration's word.
  const StoredWeights stored(folder);
  stored.expect("wte.weight", {config.vocab, config.width});
  stored.expect("wpe.weight", {config.positions, config.width});
  stored.expect(fmt::format("h.{}.mlp.c_fc.weight", config.layers - 1),
                {config.width, config.hidden()});
  return config;
}

void load_weights(const fs::path& folder, const Gpt& model) {
  StoredWeights stored(folder);
  stored.expect_tied_head();
  for (const Weight& weight : weights_of(model)) {
    sg::Shape shape = weight.parameter.full_shape();
    if (weight.transposed) std::swap(shape[0], shape[1]);
    sg::nn::init::copy_(weight.parameter, weight.flip(stored.take(weight.name, shape)));
  }
  stored.expect_all_taken();
}

void prepare_export(const fs::path& folder, const GptConfig& config, bool on_bytes) {
  require(!fs::exists(folder / "model.safetensors.index.json"),
          "{} holds weights in several files, which would be taken for the new ones; export "
          "to another folder",
          folder.string());
  require(!on_bytes || !Tokenizer::is_in(folder),
          "{} holds a tokenizer, but this model is trained on bytes; export to another folder",
          folder.string());
  prepare_folder(folder);
  const double needed = sizeof(float) * config.weights();
  const auto room = static_cast<double>(fs::space(folder).available);
  require(needed <= room, "cannot export to {}: the model takes {:.1f} MB, and {:.1f} MB are free",
          folder.string(), needed / 1e6, room / 1e6);
}

void save(const fs::path& folder, const Gpt& model, const Tokenizer& tokenizer,
          const sg::dist::ProcessGroup& world) {
  sg::StateDict tensors;
  for (const Weight& weight : weights_of(model)) {
    const sg::Tensor whole = weight.parameter.full_tensor();
    if (world.rank() == 0) tensors["transformer." + weight.name] = weight.flip(whole.to(sg::cpu));
  }
  if (world.rank() != 0) return;
  const Draft draft(folder);
  sg::save_safetensors(draft.path() / "model.safetensors", tensors, {{"format", "pt"}});

  const GptConfig& config = model.config;
  Json end_of_text = config.vocab == 50257 ? Json(50256) : Json();
  if (const auto id = tokenizer.end_of_text()) end_of_text = *id;
  const Json json{{"model_type", "gpt2"},
                  {"architectures", {"GPT2LMHeadModel"}},
                  {"activation_function", "gelu_new"},
                  {"vocab_size", config.vocab},
                  {"n_positions", config.positions},
                  {"n_layer", config.layers},
                  {"n_head", config.heads},
                  {"n_embd", config.width},
                  {"n_inner", config.hidden()},
                  {"layer_norm_epsilon", config.norm_eps},
                  {"attn_pdrop", config.dropout},
                  {"embd_pdrop", config.dropout},
                  {"resid_pdrop", config.dropout},
                  {"tie_word_embeddings", true},
                  {"bos_token_id", end_of_text},
                  {"eos_token_id", end_of_text}};
  sg::write_file_atomically(draft.path() / "config.json", json.dump(2) + '\n');
  tokenizer.copy_files(draft.path());
  for (const char* name : Tokenizer::file_names) {
    if (!tokenizer.is_bytes()) draft.move_in(name);
  }
  draft.move_in("model.safetensors");
  draft.move_in("config.json");
}

}  // namespace samples::hugging_face
