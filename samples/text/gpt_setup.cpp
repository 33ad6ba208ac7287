#include "text/gpt_setup.h"

#include "hugging_face/config.h"
#include "hugging_face/draft.h"
#include "hugging_face/peft.h"
#include "hugging_face/settings_file.h"
#include "text/byte_fallback.h"
#include "text/corpus.h"

namespace samples {

namespace fs = std::filesystem;

static bool is_same_folder(const fs::path& one, const fs::path& other) {
  const auto normal = [](const fs::path& path) { return weakly_canonical(absolute(path) / "."); };
  return !one.empty() && !other.empty() && normal(one) / "" == normal(other) / "";
}

GptSetup::GptSetup(GptFlags given) : flags(std::move(given)) {
  const std::string& format = flags.data_format;
  const bool is_raw = format == "uint16" || format == "int32";
  require(!is_raw || flags.given("--vocab") || !flags.init.empty(),
          "--data-format {} needs --vocab or --init", format);
  reads_ids = is_raw || (format == "text" && Corpus::holds_ids(flags.data));
  choose_model();
  choose_tokenizer();
  tokenizer.check_fits(model.vocab);
  choose_adapters();
}

void GptSetup::choose_model() {
  model = flags.model;
  model.recompute = flags.training.recompute;
  model.positions = context = flags.context;
  if (flags.half_residual) model.residual = flags.training.layout.dtype();
  require(flags.half_residual == (model.residual != sg::float32),
          "--half-residual needs --precision bf16 or fp16");
  if (flags.init.empty()) {
    require(model.width % model.heads == 0, "{} heads do not divide the width {}", model.heads,
            model.width);
    require(!model.is_gpt2() || model.key_heads() == model.heads, "--kv-heads needs --arch llama");
    require(model.heads % model.key_heads() == 0, "--kv-heads {} does not divide --heads {}",
            model.kv_heads, model.heads);
    return;
  }
  model = hugging_face::read_config(flags.init, model);
  if (flags.given("--arch") || flags.given("--kv-heads"))
    warnings_.emplace_back("--init sets the architecture, so --arch and --kv-heads do nothing");
  if (!flags.given("--context")) context = std::min(context, model.positions);
  if (context > model.positions) {
    const std::string excess = fmt::format("--context {} is more than the {} positions of {}",
                                           context, model.positions, flags.init);
    require(!model.is_gpt2(), "{}", excess);  // rotary positions have no hard limit
    warnings_.push_back(excess);
  }
  const hugging_face::SettingsFile file("config.json", hugging_face::Json::parse(model.source));
  if (!model.is_gpt2() && file.get("attention_dropout") > 0 && !flags.given("--dropout"))
    warnings_.emplace_back("config.json's attention_dropout is not used; --dropout sets dropout");
}

void GptSetup::choose_tokenizer() {
  const std::string& init = flags.init;
  if (flags.tokenizer == "bytes") return;
  if (flags.tokenizer.empty()) {
    if (init.empty()) return;
    if (!Tokenizer::is_in(init)) {
      if (!reads_ids) warnings_.push_back(fall_back_to_bytes(init, model));
      return;
    }
    if (model.is_gpt2() && !flags.is_chat()) {
      if (!reads_ids)
        warnings_.push_back("training on bytes; --tokenizer gpt2 would use that of " + init);
      return;
    }
  }
  require(!init.empty(),
          "--tokenizer {} reads its files from the --init folder, and none was given",
          flags.tokenizer);
  require(flags.data_format != "bytes", "--data-format bytes needs --tokenizer bytes");
  try {
    tokenizer = Tokenizer::load(init);
  } catch (const sg::Error& error) {
    // A model whose tokenizer we do not implement can still train on ids that another program made.
    if (!reads_ids || !flags.tokenizer.empty()) throw;
    warnings_.push_back(fmt::format("only files of ids can be read: {}", error.what()));
  }
}

void GptSetup::choose_adapters() {
  if (flags.lora_rank > 0) {
    lora = {.rank = flags.lora_rank,
            .alpha = flags.given("--lora-alpha") ? flags.lora_alpha
                                                 : 2 * static_cast<double>(flags.lora_rank),
            .targets = hugging_face::lora_targets(model, flags.lora_targets)};
  }
  if (!flags.adapter.empty()) {
    require(!flags.init.empty(), "--adapter needs --init, the model that it adapts");
    lora = hugging_face::read_adapter_config(flags.adapter, model);
    if (flags.lora_rank > 0 || flags.given("--lora-alpha") || !flags.lora_targets.empty())
      warnings_.emplace_back("--adapter sets the rank, alpha and targets, whatever the flags say");
  }
  for (const char* flag : {"--lora-alpha", "--lora-targets", "--lora-dropout", "--export-adapter"})
    require(lora || !flags.given(flag), "{} needs --lora-rank or --adapter", flag);
  if (lora && flags.given("--lora-dropout")) lora->dropout = flags.lora_dropout;
  if (lora && flags.init.empty())
    warnings_.emplace_back("without --init, LoRA adapts a frozen random model");
  if (!flags.init.empty() && flags.adapter.empty() &&
      exists(fs::path(flags.init) / "adapter_config.json"))
    warnings_.push_back(flags.init + " also holds an adapter, which only --adapter loads");
}

std::string GptSetup::tokenizer_source() const {
  if (!tokenizer.is_bytes()) return fs::absolute(flags.init);
  return reads_ids ? "" : "bytes";
}

hugging_face::Export GptSetup::model_export() const {
  // A Llama that is trained on ids keeps its tokenizer, even one that we could not read.
  const bool keeps_tokenizer =
      !tokenizer.is_bytes() || (reads_ids && !model.is_gpt2() && flags.tokenizer.empty());
  return {.folder = flags.export_to,
          .dtype = sg::training::Layout{.precision = flags.export_dtype}.dtype(),
          .tokenizer_from = keeps_tokenizer ? flags.init : "",
          .end_of_text = tokenizer.end_of_text()};
}

void GptSetup::check_outputs() const {
  const sg::training::Settings& training = flags.training;
  for (const std::string& output :
       {training.log, training.trace, training.save, flags.export_to, flags.export_adapter}) {
    for (const std::string& input : flags.data) {
      require(output.empty() || !Corpus::would_read(input, output),
              "{} is training data under --data {}, and would be overwritten or trained on", output,
              input);
    }
  }
  for (const std::string& output : {training.log, training.trace}) {
    for (const std::string& folder :
         {flags.init, flags.export_to, flags.adapter, flags.export_adapter}) {
      require(output.empty() || folder.empty() || !hugging_face::is_model_file(folder, output),
              "{} is a file of the model in {}, and would be overwritten", output, folder);
    }
  }
  require(!is_same_folder(flags.export_to, flags.export_adapter),
          "--export and --export-adapter need a folder each: transformers would add the adapter to "
          "weights that already include it");
  if (!flags.export_adapter.empty()) {
    require(!exists(fs::path(flags.export_adapter) / "config.json"),
            "{} holds a model, which transformers would no longer load without the adapter; give "
            "--export-adapter another folder",
            flags.export_adapter);
    require(!is_same_folder(flags.init, flags.export_to),
            "--export would replace the model that the exported adapter needs; export to another "
            "folder");
  }
  if (!flags.export_to.empty()) model_export().prepare(model, on_bytes());
  if (!flags.export_adapter.empty()) hugging_face::prepare_folder(flags.export_adapter);
}

void GptSetup::prepare_run() const {
  check_outputs();
  const auto warn = [](const std::string& text) { fmt::print(stderr, "warning: {}\n", text); };
  std::ranges::for_each(warnings_, warn);
  if (is_same_folder(flags.init, flags.export_to)) {
    warn("--export will replace the --init model in " + flags.init);
  } else if (!flags.export_to.empty() && model_export().tokenizer_from.empty() &&
             Tokenizer::is_in(flags.export_to)) {
    warn(flags.export_to + " keeps its tokenizer, which may not be that of these ids");
  }
  if (!flags.given("--data-format")) {
    if (const auto file = Corpus::find_conversations(flags.data))
      warn(file->string() +
           " looks like conversations, but is read as plain text; --data-format chat reads them");
  }
  if (flags.min_lr > flags.lr && flags.steps > flags.warmup)
    warn(fmt::format("the rate will rise from --lr {} to --min-lr {}", flags.lr, flags.min_lr));
  if (flags.steps > 0 && flags.steps < flags.warmup)
    warn(fmt::format("--steps {} ends within --warmup {}, so the rate stays below --lr",
                     flags.steps, flags.warmup));
}

}  // namespace samples
