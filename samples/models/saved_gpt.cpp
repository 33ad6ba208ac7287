#include "models/saved_gpt.h"

#include <algorithm>

namespace samples {
namespace {

SavedGpt read_saved_gpt(const sg::dist::Checkpoint& checkpoint, const std::filesystem::path& path) {
  SavedGpt saved{.weights = checkpoint.state("model")};
  const auto shape_of = [&](const char* name) {
    require(saved.weights.contains(name) && saved.weights.at(name).dim() == 2,
            "{} is not a checkpoint of train_gpt: it has no matrix '{}'", path.string(), name);
    return saved.weights.at(name).shape();
  };
  GptConfig& config = saved.config;
  config.vocab = shape_of("tokens.weight")[0];
  config.width = shape_of("tokens.weight")[1];
  config.positions = shape_of("positions.weight")[0];
  config.feed_forward = shape_of("blocks.0.up.weight")[0];
  config.layers = 1;
  while (saved.weights.contains(fmt::format("blocks.{}.up.weight", config.layers))) ++config.layers;
  config.heads = checkpoint.state("architecture")["heads"].item<std::int64_t>();

  if (std::ranges::count(checkpoint.parts(), "notes") == 0) return saved;
  sg::StateDict notes = checkpoint.state("notes");
  config.norm_eps = notes["norm_eps"].item();
  const auto letters = notes["tokenizer"].to_vector<std::uint8_t>();
  saved.tokenizer.assign(letters.begin(), letters.end());
  return saved;
}

}  // namespace

sg::StateDict GptNotes::state_dict() const {
  return {
      {"norm_eps", sg::tensor(norm_eps, {.dtype = sg::float64})},
      {"tokenizer", sg::from_data(std::vector<std::uint8_t>(tokenizer.begin(), tokenizer.end()))}};
}

std::optional<SavedGpt> SavedGpt::find(const std::filesystem::path& folder, bool warn) {
  std::string fault;
  for (const std::filesystem::path& path : sg::dist::Checkpoint::list(folder)) {
    if (warn && !fault.empty())
      fmt::print(stderr, "warning: passing over a damaged checkpoint: {}\n", fault);
    std::optional<sg::dist::Checkpoint> checkpoint;
    try {
      checkpoint.emplace(path).verify();
    } catch (const sg::Error& error) {
      fault = error.what();
      continue;
    }
    return read_saved_gpt(*checkpoint, path);
  }
  require(fault.empty(), "{} holds no whole checkpoint: {}", folder.string(), fault);
  return std::nullopt;
}

}  // namespace samples
