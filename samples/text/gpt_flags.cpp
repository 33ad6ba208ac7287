#include "text/gpt_flags.h"

#include "models/hugging_face.h"

namespace samples {

std::optional<int> GptFlags::parse(int argc, char** argv) {
  sg::training::CommandLine flags(
      "Trains GPT-2 on text.",
      "  train_gpt --data book.txt\n"
      "  train_gpt --data notes/ --strategy fsdp --ranks 2 --export model/\n"
      "  train_gpt --data book.txt --init gpt2/ --tokenizer gpt2 --context 128 --lr "
      "3e-5 --min-lr 0\n"
      "  mpirun -n 4 train_gpt --data book.txt --strategy ddp --precision bf16\n");
  flags.section("Data");
  flags.list("--data", data, "Text files or folders");
  flags.require("--data");
  flags.choice("--tokenizer", tokenizer,
               "bytes has 256 ids; gpt2 reads its files from the --init folder", {"bytes", "gpt2"});
  flags.choice("--data-format", data_format,
               "text is decoded, with Unix line ends; the others are raw ids, memory-mapped",
               {"text", "bytes", "uint16", "int32"});
  flags.real("--val-fraction", val_fraction, "The share at the end that is held out", 0, 1);
  flags.integer("--context", context, "Tokens per sample");
  flags.toggle("--no-shuffle", no_shuffle, "Take the samples in order");
  flags.section("Model");
  flags.integer("--layers", model.layers, "Blocks", 1, 1 << 16);
  flags.integer("--heads", model.heads, "Attention heads; they must divide the width");
  flags.integer("--width", model.width, "Features per token");
  flags.integer("--vocab", model.vocab, "Ids, for files of raw ids", 1, 1 << 24);
  flags.real("--dropout", model.dropout, "Probability", 0, 1);
  flags.text("--init", init,
             "Start from this Hugging Face model folder, which sets the architecture");
  flags.text("--export", export_to, "Write such a folder at the end");
  flags.integer("--sample", sample, "Tokens to generate at the end; by default it stops after 3 s",
                0);
  flags.section("Optimizer (AdamW)");
  flags.integer("--steps", steps, "Updates; with 0, only validate", 0);
  flags.integer("--warmup", warmup, "Steps over which the rate rises", 0);
  flags.real("--lr", lr, "The rate after the warm-up");
  flags.real("--min-lr", min_lr, "The rate at the end of the cosine");
  flags.real("--beta1", beta1, "Decay of the gradient's mean", 0, 1);
  flags.real("--beta2", beta2, "Decay of its square's mean", 0, 1);
  flags.real("--weight-decay", weight_decay, "For tensors of two or more dimensions");
  flags.real("--clip", clip, "Limit of the global gradient norm; 0 for none");
  flags.add(training);

  const std::optional<int> status = flags.parse(argc, argv);
  tokenizer_given = flags.given("--tokenizer");
  vocab_given = flags.given("--vocab");
  context_given = flags.given("--context");
  if (flags.given("--sample")) sample_seconds = 1e9;
  return status;
}

Tokenizer GptFlags::load_tokenizer() const {
  if (tokenizer == "bytes") return {};
  require(!init.empty(),
          "--tokenizer gpt2 reads its files from the --init folder, and none was given");
  require(data_format != "bytes", "--data-format bytes needs --tokenizer bytes");
  hugging_face::read_config(init, model);  // another architecture is the likelier fault
  return Tokenizer::gpt2(init);
}

std::string GptFlags::tokenizer_source() const {
  if (tokenizer != "bytes") return std::filesystem::absolute(init);
  return on_bytes() ? "bytes" : "";
}

void GptFlags::resolve_model(const Tokenizer& chosen) {
  require(vocab_given || !init.empty() || data_format == "text" || data_format == "bytes",
          "--data-format {} needs --vocab or --init", data_format);
  model.recompute = training.recompute;
  model.positions = context;
  if (!init.empty()) model = hugging_face::read_config(init, model);
  chosen.check_fits(model.vocab);
  if (!context_given) context = std::min(context, model.positions);
  require(context <= model.positions, "--context {} is more than the {} positions of {}", context,
          model.positions, init);
  require(model.width % model.heads == 0, "{} heads do not divide the width {}", model.heads,
          model.width);
}

void GptFlags::prepare_run() const {
  for (const std::string& output : {training.log, training.trace, training.save, export_to}) {
    for (const std::string& input : data) {
      require(output.empty() || !Corpus::would_read(input, output),
              "{} is training data under --data {}, and would be overwritten or trained on", output,
              input);
    }
  }
  for (const std::string& output : {training.log, training.trace}) {
    for (const std::string& folder : {init, export_to}) {
      require(output.empty() || folder.empty() || !hugging_face::is_model_file(folder, output),
              "{} is a file of the model in {}, and would be overwritten", output, folder);
    }
  }
  if (!export_to.empty()) {
    hugging_face::prepare_export(export_to, model, on_bytes());
    if (std::error_code absent; std::filesystem::equivalent(init, export_to, absent)) {
      fmt::print(stderr, "warning: --export will replace the --init model in {}\n", init);
    } else if (tokenizer == "bytes" && Tokenizer::is_in(export_to)) {
      fmt::print(stderr, "warning: {} keeps its tokenizer, which may not be that of these ids\n",
                 export_to);
    }
  }
  if (!tokenizer_given && on_bytes() && !init.empty() && Tokenizer::is_in(init))
    fmt::print(stderr, "warning: training on bytes; --tokenizer gpt2 would use that of {}\n", init);
  if (min_lr > lr && steps > warmup)
    fmt::print(stderr, "warning: the rate will rise from --lr {} to --min-lr {}\n", lr, min_lr);
  if (steps > 0 && steps < warmup)
    fmt::print(stderr,
               "warning: --steps {} ends within --warmup {}, so the rate stays below --lr\n", steps,
               warmup);
}

std::string GptFlags::survey(const Corpus& corpus) const {
  const std::int64_t split = training_tokens(corpus);
  const std::uint32_t checksum = corpus.survey(0, split, model.vocab);
  corpus.survey(split, corpus.size(), model.vocab);
  return fmt::format("{} {}", split, checksum);
}

std::pair<sg::dist::Dataset, sg::dist::Dataset> GptFlags::datasets(const Corpus& corpus) const {
  const std::int64_t split = training_tokens(corpus);
  std::pair both(corpus.samples(0, split, context, model.vocab),
                 corpus.samples(split, corpus.size(), context, model.vocab));
  require(both.first.size() > 0 || (steps == 0 && both.second.size() > 0),
          "{} is too short: {} of its {} tokens are for training, and one sample at --context {} "
          "takes {}",
          data.size() == 1 ? data[0] : "the data", split, corpus.size(), context, context + 1);
  return both;
}

}  // namespace samples
