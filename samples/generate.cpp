// Continues a prompt with a GPT-2 from a Hugging Face folder.

#include "text/generate.h"

#include <fmt/format.h>

#include "models/hugging_face.h"

using namespace samples;

int main(int argc, char** argv) {
  std::string folder;
  std::string prompt = "\n";
  std::string kind;
  std::int64_t seed = 0;
  bool print_ids = false;
  GenerateOptions options{.tokens = 64};
  sg::training::Layout layout;
  sg::training::CommandLine flags(
      "Continues a prompt with GPT-2.",
      "  generate --init gpt2/ --prompt 'The meaning of life is' --top-k 40\n"
      "  generate --init model/ --prompt ROMEO: --temperature 0 --tokens 200\n");
  flags.text("--init,--model", folder, "A Hugging Face model folder, such as --export writes");
  flags.text("--prompt", prompt, "The text to continue", "TEXT");
  flags.choice("--tokenizer", kind, "By default gpt2 if the folder has its files",
               {"bytes", "gpt2"});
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
    const GptConfig config = hugging_face::read_config(folder, {});
    const bool gpt2 = kind.empty() ? Tokenizer::is_in(folder) : kind == "gpt2";
    const Tokenizer tokenizer = gpt2 ? Tokenizer::gpt2(folder) : Tokenizer();
    tokenizer.check_fits(config.vocab);
    const auto model = sg::training::distribute<Gpt>(layout, world, config);
    hugging_face::load_weights(folder, *model);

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
