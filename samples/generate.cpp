// Continues a prompt, or answers it, with a model from a Hugging Face folder or a checkpoint.

#include "text/generate.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "hugging_face/config.h"
#include "hugging_face/peft.h"
#include "hugging_face/weights.h"
#include "models/saved_decoder.h"
#include "text/byte_fallback.h"
#include "text/chat_template.h"

namespace samples {
namespace {

struct GenerateFlags {
  std::string folder;
  std::string adapter;
  std::string prompt = "\n";
  std::string tokenizer;
  std::string tokenizer_from;
  std::int64_t seed = 0;
  bool chat = false;
  bool endless = false;
  bool print_ids = false;
  bool print_json = false;
  GenerateOptions options{.tokens = 64};
  sg::training::Layout layout;

  std::optional<int> parse(int argc, char** argv) {
    sg::training::CommandLine flags(
        "Continues a prompt with GPT-2, Llama or Qwen.",
        "  generate --init gpt2/ --prompt 'The meaning of life is' --top-k 40\n"
        "  generate --init smollm2/ --adapter tuned/ --chat --prompt 'What is FSDP?' --top-p 0.9\n"
        "  generate --init model/ --prompt ROMEO: --temperature 0 --tokens 200\n");
    flags.text("--init,--model", folder,
               "A Hugging Face model folder, or what train_gpt --save wrote");
    flags.text("--adapter", adapter, "A folder with peft's LoRA adapter for that model");
    flags.text("--prompt", prompt, "The text to continue", "TEXT");
    flags.toggle("--chat", chat, "Make the prompt a user's turn, and print the answer");
    flags.choice("--tokenizer", tokenizer, "By default the model's own, which gpt2 also stands for",
                 {"bytes", "model", "gpt2"});
    flags.text("--tokenizer-from", tokenizer_from, "The folder of its files, if that is another");
    flags.integer("--tokens", options.tokens, "The most tokens to add", 0);
    flags.toggle("--no-stop", endless, "Go on after the end-of-text id");
    flags.real("--temperature", options.temperature, "With 0, always the likeliest token");
    flags.integer("--top-k", options.top_k, "Draw among only this many of the likeliest; 0 for all",
                  0);
    flags.real("--top-p", options.top_p, "Draw among the fewest that have this probability", 0, 1);
    flags.integer("--seed", seed, "Of the draws", 0, std::numeric_limits<std::int64_t>::max());
    flags.toggle("--ids", print_ids, "Print the ids of the prompt and what follows, and not text");
    flags.toggle("--json", print_json, "Add a line with the new ids, their text and their speed");
    flags.add(layout);
    return flags.parse(argc, argv);
  }
};

/// Returns the folder with the tokenizer's files, or an empty string if text is read as bytes.
std::string find_tokenizer(const GenerateFlags& flags, const DecoderNotes& notes, bool warn) {
  std::string source = flags.tokenizer_from.empty() ? notes.tokenizer : flags.tokenizer_from;
  if (source.empty() && Tokenizer::is_in(flags.folder)) source = flags.folder;
  if (source.empty() && flags.tokenizer.empty()) {
    const std::string warning = fall_back_to_bytes(flags.folder, notes.config);
    if (warn && notes.config.vocab > 256)
      fmt::print(stderr, "warning: {}; --tokenizer-from names one\n", warning);
  }
  const bool has_none = source.empty() || source == "bytes";
  if (flags.tokenizer == "bytes" || (flags.tokenizer.empty() && has_none)) return "";
  require(!has_none && Tokenizer::is_in(source),
          "{}; name a folder with the tokenizer's files with --tokenizer-from",
          has_none ? "the model comes with no tokenizer"
                   : source + " has neither vocab.json and merges.txt, nor tokenizer.json");
  return source;
}

void print(const GenerateFlags& flags, const Tokenizer& tokenizer, std::vector<std::int64_t> ids,
           const Continuation& result) {
  const std::vector<std::int64_t> words(result.ids.begin(),
                                        result.ids.end() - (result.ended ? 1 : 0));
  if (flags.print_ids) {
    ids.insert(ids.end(), result.ids.begin(), result.ids.end());
    fmt::print("{}\n", fmt::join(ids, " "));
  } else {
    ids.erase(ids.begin(),
              flags.chat ? ids.end() : ids.begin() + std::ssize(tokenizer.start_ids()));
    ids.insert(ids.end(), words.begin(), words.end());
    fmt::print("{}\n", tokenizer.decode(ids));
  }
  if (!flags.print_json) return;
  const nlohmann::json line{{"ids", result.ids},
                            {"text", tokenizer.decode(words)},
                            {"tokens_per_second", result.tokens_per_second}};
  fmt::print("{}\n", line.dump());
}

void run(const GenerateFlags& flags, sg::dist::ProcessGroup& world) {
  const std::filesystem::path folder = flags.folder;
  require(!folder.empty(), "--init is required: it names the model's folder");
  std::optional<SavedDecoder> saved =
      exists(folder / "config.json") ? std::nullopt : SavedDecoder::find(folder, world.rank() == 0);
  DecoderNotes notes =
      saved ? DecoderNotes(*saved) : DecoderNotes{hugging_face::read_config(folder)};
  const DecoderConfig& config = notes.config;
  if (!flags.adapter.empty()) {
    require(!notes.lora, "{} has adapters of its own, so it takes no --adapter", flags.folder);
    notes.lora = hugging_face::read_adapter_config(flags.adapter, config);
  }
  if (flags.adapter.empty() && exists(folder / "adapter_config.json") && world.rank() == 0)
    fmt::print(stderr, "warning: {} also holds an adapter, which only --adapter loads\n",
               flags.folder);
  const std::string source = find_tokenizer(flags, notes, world.rank() == 0);
  const Tokenizer tokenizer = source.empty() ? Tokenizer() : Tokenizer::load(source);
  tokenizer.check_fits(config.vocab);

  GenerateOptions options = flags.options;
  options.context = config.positions;
  options.vocab = drawable_ids(config, tokenizer);
  options.end_ids = hugging_face::end_ids(saved ? std::filesystem::path(source) : folder, config);
  if (options.end_ids.empty() && tokenizer.end_of_text())
    options.end_ids = {*tokenizer.end_of_text()};
  std::vector<std::int32_t> start = tokenizer.start_ids();
  if (flags.chat) {
    require(!source.empty(), "--chat needs a tokenizer with a chat template, and {} has none",
            flags.folder);
    const ChatTemplate chat(source, tokenizer);
    start = chat.prompt(flags.prompt);
    options.end_ids.push_back(chat.end_of_turn());
  } else {
    std::ranges::copy(tokenizer.encode(flags.prompt, "the prompt"), std::back_inserter(start));
  }
  if (flags.endless) options.end_ids.clear();
  if (std::ssize(start) > config.positions && flags.options.tokens > 0 && world.rank() == 0)
    fmt::print(stderr, "warning: the model sees only the last {} of the prompt's {} tokens\n",
               config.positions, start.size());

  const DistributedDecoder model = distribute_decoder(flags.layout, world, config, notes.lora);
  if (saved) {
    model->load_state_dict(std::exchange(saved->weights, {}), flags.adapter.empty());
  } else {
    hugging_face::load_weights(folder, *model);
  }
  if (!flags.adapter.empty()) hugging_face::load_adapter(flags.adapter, *model);

  sg::manual_seed(flags.seed);
  const std::vector<std::int64_t> prompt(start.begin(), start.end());
  const Continuation result = generate(model, prompt, options);
  if (world.rank() == 0) print(flags, tokenizer, prompt, result);
}

}  // namespace
}  // namespace samples

int main(int argc, char** argv) {
  samples::GenerateFlags flags;
  if (const auto status = flags.parse(argc, argv)) return *status;
  return flags.layout.run([&](sg::dist::ProcessGroup& world) { samples::run(flags, world); });
}
