// Where generate stops, what it draws from, and what it sees of a long text.

#include <set>

#include "support/family_runs.h"

namespace {

using namespace support;
using nlohmann::json;
using Ids = std::vector<int>;

TEST(Generate, StopsAfterAnEndOfTextId) {
  const Ids all = transformers()["qwen3"]["greedy"];
  const Ids until_the_end(all.begin(), std::ranges::find(all, all[6]) + 1);
  const ChangedCopy model("families/qwen3", "config.json", {{"eos_token_id", all[6]}});
  EXPECT_EQ(generated(model.path())["ids"], until_the_end);
  EXPECT_EQ(generated(model.path(), {"--no-stop"})["ids"], all);

  write_file(model / "generation_config.json", json{{"eos_token_id", {258, all[0]}}}.dump());
  const json line = generated(model.path());
  EXPECT_EQ(line["ids"], Ids{all[0]});
  EXPECT_EQ(line["text"], "");
  EXPECT_GT(line["tokens_per_second"], 0);
}

TEST(Generate, TopPDrawsAmongTheFewestThatReachIt) {
  const auto drawn = [](const std::string& flags) {
    return generated(fixture("families/qwen3"), words_of(flags))["ids"];
  };
  EXPECT_EQ(drawn("--temperature 1 --top-p 0"), transformers()["qwen3"]["greedy"]);
  // At this temperature the 4 likeliest have a quarter each, so 0.6 takes 3 of them.
  EXPECT_EQ(drawn("--temperature 1e6 --top-k 4 --top-p 0.6"), drawn("--temperature 1e6 --top-k 3"));
  EXPECT_NE(drawn("--temperature 1e6 --top-k 4"), drawn("--temperature 1e6 --top-k 3"));
}

TEST(Generate, Gpt2ChoosesEachTokenAsItWouldWithoutTheCache) {
  // Its 19 positions are full after 10 tokens, and then the window moves.
  const TemporaryFolder folder;
  train(reference_run() + words_of("--steps 60") + Words{"--export", folder.path()});
  const Ids all = generated(folder.path(), words_of("--tokens 14 --ranks 2 --tp 2"))["ids"];
  std::string prompt = "each rank";
  for (const int id : all) {
    EXPECT_EQ(generated(folder.path(), {"--prompt", prompt, "--tokens", "1"})["ids"], Ids{id});
    prompt += static_cast<char>(id);
  }
  EXPECT_GT(std::set(all.begin(), all.end()).size(), 3);
}

TEST(Generate, AFullRotaryWindowStartsAgainFromItsLaterHalf) {
  const ChangedCopy model("families/qwen3", "config.json", {{"max_position_embeddings", 10}});
  const std::string letters = "abcdefghij";
  const Ids ids = generated(model.path(), {"--prompt", letters, "--tokens", "5"})["ids"];
  ASSERT_NE(ids[0], 0);
  const std::string later_half = letters.substr(6) + static_cast<char>(ids[0]);
  EXPECT_EQ(generated(model.path(), {"--prompt", later_half, "--tokens", "4"})["ids"],
            Ids(ids.begin() + 1, ids.end()));
}

TEST(Generate, RefusesToChatWithoutATemplate) {
  const Words command = program("generate") + Words{"--init", fixture("families/llama")};
  expect_one_error(command + Words{"--chat"}, "--chat needs a tokenizer");
}

}  // namespace
