#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "text/gpt_setup.h"

namespace samples {

/// What train_gpt learns from, be it a stream of tokens or conversations.
struct GptData {
  /// One rank passes `survey`. That rank also looks for ids that the model lacks, and prints how
  /// many conversations were cut.
  static GptData read(const GptSetup& setup, bool survey);

  sg::dist::Dataset training;
  sg::dist::Dataset validation;
  /// The value for `Task::data_id`. For a stream of tokens, only a survey sets it.
  std::string id;
  /// The prompt of the sample that is shown at the end, and the ids that end it.
  std::vector<std::int64_t> opening;
  std::vector<std::int64_t> end_ids;
};

}  // namespace samples
