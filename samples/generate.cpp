// Continues a prompt with a GPT-2 from a Hugging Face folder or a checkpoint.

#include "text/generate.h"

#include <fmt/format.h>

#include "models/hugging_face.h"
#include "models/saved_gpt.h"

using namespace samples;

/// `kind` is the flag --tokenizer, and `source` is "bytes", a folder, or empty if nothing is known.
static Tokenizer choose_tokenizer(const std::string& kind, const std::string& source) {
  if (kind == "bytes" || (kind.empty() && (source.empty() || source == "bytes"))) return {};
  require(source != "bytes" && Tokenizer::is_in(source),
          "{}; name a folder with the tokenizer's files with --tokenizer-from",
          source.empty() || source == "bytes"
              ? "the model comes with no tokenizer"
              : source + " has neither vocab.json and merges.txt, nor tokenizer.json");
  return Tokenizer::gpt2(source);
}

int main(int argc, char** argv) {
  std::string folder;
  std::string prompt = "\n";
  std::string kind;
  std::string tokenizer_folder;
  std::int64_t seed = 0;
  bool print_ids = false;
  GenerateOptions options{.tokens = 64};
  sg::training::Layout layout;
  sg::training::CommandLine flags(
      "Continues a prompt with GPT-2.",
      "  generate --init gpt2/ --prompt 'The meaning of life is' --top-k 40\n"
      "  generate --init model/ --prompt ROMEO: --temperature 0 --tokens 200\n");
  flags.text("--init,--model", folder,
             "A Hugging Face model folder, or what train_gpt --save wrote");
  flags.text("--prompt", prompt, "The text to continue", "TEXT");
  flags.choice("--tokenizer", kind, "By default gpt2 if the folder has its files",
               {"bytes", "gpt2"});
  flags.text("--tokenizer-from", tokenizer_folder, "The folder of its files, if that is another");
  flags.integer("--tokens", options.tokens, "Tokens to add", 0);
  flags.real("--temperature", options.temperature, "With 0, always the likeliest token");
  flags.integer("--top-k", options.top_k, "Draw among only this many of the likeliest; 0 for all",
                0);
  flags.integer("--seed", seed, "Of the draws", 0, std::numeric_limits<std::int64_t>::max());
  flags.toggle("--ids", print_ids, "Print token ids and not text");
  flags.add(layout);
  if (const auto status = flags.parse(argc, argv)) return *status;

  return layout.run([&](sg::dist::ProcessGroup& world) {
    require(!folder.empty(), "--init is required: it names the model's folder");
    const bool exported = std::filesystem::exists(std::filesystem::path(folder) / "config.json");
    std::optional<SavedGpt> saved =
        exported ? std::nullopt : SavedGpt::find(folder, world.rank() == 0);
    const GptConfig config = saved ? saved->config : hugging_face::read_config(folder, {});
    std::string source = tokenizer_folder;
    if (source.empty() && saved) source = saved->tokenizer;
    if (source.empty() && Tokenizer::is_in(folder)) source = folder;
    if (source.empty() && kind.empty() && config.vocab > 256 && world.rank() == 0)
      fmt::print(stderr,
                 "warning: {} comes with no tokenizer, so the prompt is read as bytes; "
                 "--tokenizer-from names one\n",
                 folder);
    const Tokenizer tokenizer = choose_tokenizer(kind, source);
    tokenizer.check_fits(config.vocab);
    const auto model = sg::training::distribute<Gpt>(layout, world, config);
    if (saved) {
      model->load_state_dict(std::exchange(saved->weights, {}));
    } else {
      hugging_face::load_weights(folder, *model);
    }

    GenerateOptions own = options;
    own.context = config.positions;
    own.vocab = tokenizer.vocab();
    const std::vector<std::int32_t> start = tokenizer.encode(prompt, "the prompt");
    sg::manual_seed(seed);
    const std::vector<std::int64_t> ids = generate(model, {start.begin(), start.end()}, own);
    if (world.rank() == 0)
      fmt::print("{}\n", print_ids ? fmt::to_string(fmt::join(ids, " ")) : tokenizer.decode(ids));
  });
}
