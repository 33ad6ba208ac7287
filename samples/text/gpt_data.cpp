#include "text/gpt_data.h"

#include "hugging_face/config.h"
#include "text/conversations.h"
#include "text/corpus.h"

namespace samples {
namespace {

std::int64_t training_share(const GptFlags& flags, std::int64_t count) {
  return static_cast<std::int64_t>((1 - flags.val_fraction) * static_cast<double>(count));
}

std::string name_of_data(const GptFlags& flags) {
  return flags.data.size() == 1 ? flags.data[0] : "the data";
}

bool has_enough(const GptData& data, const GptFlags& flags) {
  return data.training.size() > 0 || (flags.steps == 0 && data.validation.size() > 0);
}

GptData read_tokens(const GptSetup& setup, bool survey) {
  const GptFlags& flags = setup.flags;
  const std::int64_t vocab = setup.model.vocab;
  const Corpus corpus(flags.data, flags.data_format, setup.tokenizer);
  const std::int64_t split = training_share(flags, corpus.size());
  GptData data{.training = corpus.samples(0, split, setup.context, vocab),
               .validation = corpus.samples(split, corpus.size(), setup.context, vocab),
               .opening = corpus.tokens(0, 1).to_vector<std::int64_t>()};
  require(has_enough(data, flags),
          "{} is too short: {} of its {} tokens are for training, and one sample at --context {} "
          "takes {}",
          name_of_data(flags), split, corpus.size(), setup.context, setup.context + 1);
  if (!survey) return data;
  try {
    data.id = fmt::format("{} {}", split, corpus.survey(0, split, vocab));
    corpus.survey(split, corpus.size(), vocab);
  } catch (const sg::Error& error) {
    if (!flags.init.empty()) throw;
    throw sg::Error(fmt::format("{}; --vocab sets their number", error.what()));
  }
  return data;
}

void warn_of_unknown_ends(const GptSetup& setup, const std::vector<std::int64_t>& learned) {
  const std::vector<std::int64_t> known = hugging_face::end_ids(setup.flags.init, setup.model);
  for (const std::int64_t id : learned) {
    if (!known.empty() && std::ranges::count(known, id) == 0)
      fmt::print(
          stderr,
          "warning: answers end in {}, but the model's eos_token_id lacks its id {}; add that "
          "to generation_config.json, or generating may not stop\n",
          setup.tokenizer.decode({id}), id);
  }
}

GptData read_conversations(const GptSetup& setup, bool survey) {
  const GptFlags& flags = setup.flags;
  const Conversations all(flags.data, setup.tokenizer, flags.init, setup.context);
  const std::int64_t split = training_share(flags, all.size());
  GptData data{.training = all.samples(0, split),
               .validation = all.samples(split, all.size()),
               .id = fmt::format("{} {}", split, all.checksum())};
  require(has_enough(data, flags),
          "{} is too short: --val-fraction {} leaves none of its {} "
          "conversations for training",
          name_of_data(flags), flags.val_fraction, all.size());
  require(all.largest_id() < setup.model.vocab,
          "the data has token {}, but the model's vocabulary has only {} ids", all.largest_id(),
          setup.model.vocab);
  require(all.without_targets() < all.size(),
          "--context {} cuts every conversation before its answer, so there is nothing to learn",
          setup.context);
  if (!setup.tokenizer.is_bytes()) data.end_ids.assign(all.end_ids().begin(), all.end_ids().end());
  if (survey) {
    warn_of_unknown_ends(setup, data.end_ids);
    fmt::print("{} conversations, {} cut to --context {}\n", all.size(), all.cut(), setup.context);
    if (all.without_targets() > 0)
      fmt::print(stderr, "warning: --context {} cuts {} conversations before their answers\n",
                 setup.context, all.without_targets());
  }
  const auto [inputs, targets] = all.samples(0, all.size()).get({all.size() - 1});
  const auto first_target = sg::argmax((targets[0] >= 0).to(sg::int64), 0).item<std::int64_t>();
  if (sg::any(targets >= 0).item<bool>())
    data.opening = inputs[0].slice(0, 0, first_target + 1).to_vector<std::int64_t>();
  return data;
}

}  // namespace

GptData GptData::read(const GptSetup& setup, bool survey) {
  return setup.flags.is_chat() ? read_conversations(setup, survey) : read_tokens(setup, survey);
}

}  // namespace samples
