// Ids against those of Hugging Face's tokenizers, and what is refused.

#include "folders.h"
#include "text/encoder.h"

namespace {

using namespace support;
using nlohmann::json;
using Ids = std::vector<std::int32_t>;

class Family : public testing::TestWithParam<std::string> {
 protected:
  json expected = text_fixture("expected_ids");
  samples::Tokenizer tokenizer = TokenizerFolder(GetParam()).load();
};

TEST_P(Family, GivesTheIdsOfTokenizersHoweverTheTextIsCut) {
  samples::TextEncoder encoder(tokenizer);
  for (std::size_t i = 0; const std::string text : expected["texts"]) {
    const Ids right = expected["ids"][GetParam()][i++];
    EXPECT_EQ(tokenizer.encode(text, "text"), right) << text;
    for (std::size_t step = 1; step < text.size(); ++step) {
      Ids ids;
      for (std::size_t at = 0; at < text.size(); at += step) {
        const Ids more = encoder.encode(text.substr(at, step), "text", at + step >= text.size());
        ids.insert(ids.end(), more.begin(), more.end());
      }
      ASSERT_EQ(ids, right) << text << " in parts of " << step;
    }
  }
}

TEST_P(Family, HoldsBackLittleOfATextWithoutLinesOrSpaces) {
  samples::TextEncoder encoder(tokenizer);
  std::string text;
  for (int i = 0; i < 1000; ++i) text += "日本語the。";
  EXPECT_GT(encoder.encode(text, "text", false).size(), 1000);
  EXPECT_LT(encoder.encode("", "text").size(), 20);
}

INSTANTIATE_TEST_SUITE_P(Tokenizer, Family, testing::Values("gpt2", "smol", "qwen", "llama", "odd"),
                         [](const auto& info) { return info.param; });

TEST(Tokenizer, TakesVeryLongWordsAndRuns) {
  const samples::Tokenizer tokenizer = TokenizerFolder("qwen").load();
  for (const std::string unit : {"a", " ", " \n", "\u0334"}) {
    std::string text;
    for (int i = 0; i < 300'000; ++i) text += unit;
    text += 'x';
    const Ids ids = tokenizer.encode(text, "text");
    EXPECT_TRUE(tokenizer.decode({ids.begin(), ids.end()}) == text) << unit;
  }
}

TEST(Tokenizer, NamesTheByteThatIsNotUtf8) {
  samples::TextEncoder encoder(TokenizerFolder("qwen").load());
  encoder.encode("abc\xC3", "book", false);
  EXPECT_TRUE(fails_with([&] { encoder.encode("\xA9\xED\xA0\x80", "book"); },
                         {"book is not valid UTF-8 near byte 5"}));
}

TEST(Tokenizer, RefusesBySettingWhatItDoesNotImplement) {
  const std::string pattern = "/pre_tokenizer/pretokenizers/0/pattern/Regex";
  const std::vector<std::tuple<std::string, json, std::string>> changes{
      {"/model/type", "Unigram", "Unigram"},
      {"/model/byte_fallback", true, "byte_fallback"},
      {"/model/dropout", 0.1, "dropout"},
      {"/model/end_of_word_suffix", "</w>", "end_of_word_suffix"},
      {"/model/vocab/a", -1, "the id -1"},
      {"/truncation", {{"max_length", 5}}, "truncation"},
      {"/padding", {{"strategy", {{"Fixed", 5}}}}, "padding"},
      {"/normalizer/type", "NFKC", "normalizer \"NFKC\""},
      {"/pre_tokenizer", {{"type", "Metaspace"}}, "pre_tokenizer \"Metaspace\""},
      {"/pre_tokenizer", nullptr, "without ByteLevel"},
      {"/pre_tokenizer/pretokenizers/0/behavior", "Contiguous", "behavior"},
      {"/post_processor", {{"type", "Other"}}, "post_processor"},
      {"/added_tokens/0/single_word", true, "single_word"},
      {pattern, R"(a|\w+)", R"(at '\w+')"},
      {pattern, "(?<=a)b", "pattern"},
      {pattern, "a{1,3}+", "pattern"},
      {pattern, "(?i:ss)", "pattern"},
      {pattern, "[a&&b]", "pattern"},
      {pattern, "(a", "pattern"},
      {pattern, "a*", "empty"}};
  for (const auto& [place, value, cause] : changes) {
    const TokenizerFolder folder("qwen");
    json changed = text_fixture("qwen");
    changed[json::json_pointer(place)] = value;
    folder.write("tokenizer.json", changed);
    EXPECT_TRUE(fails_with([&] { folder.load(); }, {"tokenizer.json", cause})) << place;
  }
}

TEST(Tokenizer, KnowsHowATextStartsAndEnds) {
  const TokenizerFolder llama("llama");
  EXPECT_EQ(llama.load().start_ids(), Ids{*llama.load().mark("<|begin_of_text|>")});
  EXPECT_EQ(llama.load().end_of_text(), std::nullopt);

  const TokenizerFolder qwen("qwen");
  const auto end = [&] { return qwen.load().bytes_of(*qwen.load().end_of_text()); };
  EXPECT_EQ(qwen.load().start_ids(), Ids());
  EXPECT_EQ(end(), "<|endoftext|>");
  qwen.write("tokenizer_config.json", {{"eos_token", "<|im_end|>"}});
  EXPECT_EQ(end(), "<|im_end|>");
  qwen.write("special_tokens_map.json", {{"eos_token", {{"content", "<|im_start|>"}}}});
  EXPECT_EQ(end(), "<|im_start|>");
}

TEST(Tokenizer, ReadsWholeClassicFilesOnlyWhereThereIsNoTokenizerJson) {
  const TokenizerFolder folder("gpt2");
  const json expected = text_fixture("expected_ids");
  json model = text_fixture("gpt2")["model"];
  model["vocab"]["<|endoftext|>"] = model["vocab"].size();
  folder.write("vocab.json", model["vocab"]);
  write_file(folder / "merges.txt", "");
  const auto expect_right_ids = [&] {
    const samples::Tokenizer tokenizer = folder.load();
    for (std::size_t i = 0; const std::string text : expected["texts"])
      EXPECT_EQ(json(tokenizer.encode(text, "text")), expected["ids"]["gpt2"][i++]);
  };
  expect_right_ids();

  std::filesystem::remove(folder / "tokenizer.json");
  std::string merges = "#version: 0.2";
  for (const json& merge : model["merges"])
    merges += "\r" + merge[0].get<std::string>() + " " + merge[1].get<std::string>();
  for (const std::size_t length : {std::size_t{0}, merges.rfind('\r'), merges.size() - 1}) {
    write_file(folder / "merges.txt", merges.substr(0, length));
    EXPECT_TRUE(fails_with([&] { folder.load(); }, {"merges.txt"})) << length;
  }
  write_file(folder / "merges.txt", merges);
  expect_right_ids();
  folder.write("tokenizer_config.json", {{"tokenizer_class", "Qwen2Tokenizer"}});
  EXPECT_TRUE(fails_with([&] { folder.load(); }, {"without a tokenizer.json", "Qwen2Tokenizer"}));
}

}  // namespace
