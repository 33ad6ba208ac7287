#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "models/gpt.h"
#include "text/corpus.h"

namespace samples {

/// The command line of train_gpt.
struct GptFlags {
  std::vector<std::string> data;
  std::string tokenizer = "bytes";
  std::string data_format = "text";
  double val_fraction = 0.1;
  std::int64_t context = 64;
  bool context_given = false;
  bool tokenizer_given = false;
  bool vocab_given = false;
  bool no_shuffle = false;

  GptConfig model;
  std::string init;
  std::string export_to;

  std::int64_t steps = 2000;
  std::int64_t warmup = 100;
  double lr = 1e-3;
  double min_lr = 1e-4;
  double beta1 = 0.9;
  double beta2 = 0.99;
  double weight_decay = 0.1;
  double clip = 1;

  std::int64_t sample = 300;
  double sample_seconds = 3;
  sg::training::Settings training{.batch = 12};

  /// Returns an exit status if the program should stop.
  std::optional<int> parse(int argc, char** argv);
  /// Completes `model` and `context`, from the `init` folder if there is one.
  void resolve_model(const Tokenizer& chosen);
  Tokenizer load_tokenizer() const;
  /// As in `GptNotes`.
  std::string tokenizer_source() const;
  bool on_bytes() const {
    return tokenizer == "bytes" && (data_format == "text" || data_format == "bytes");
  }
  /// On one rank: checks where the results will go, and warns of likely slips.
  void prepare_run() const;
  /// On one rank: refuses ids that the model lacks, and returns a `Task::data_id`.
  std::string survey(const Corpus& corpus) const;
  /// For training and for validation.
  std::pair<sg::dist::Dataset, sg::dist::Dataset> datasets(const Corpus& corpus) const;

 private:
  std::int64_t training_tokens(const Corpus& corpus) const {
    return static_cast<std::int64_t>((1 - val_fraction) * static_cast<double>(corpus.size()));
  }
};

}  // namespace samples
