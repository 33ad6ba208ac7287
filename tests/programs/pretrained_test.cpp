// Text and model folders as they really come.

#include <fmt/core.h>
#include <sys/stat.h>

#include "support/gpt_runs.h"

namespace {

using namespace support;
using nlohmann::json;
using testing::HasSubstr;

class Files : public testing::Test {
 protected:
  std::vector<json> train_on(const std::string& contents, const std::string& flags = "") {
    write_file(folder / "le thé.txt", contents);
    Words command = small_model() + words_of("--steps 3 --no-shuffle " + flags);
    command[2] = folder / "le thé.txt";
    return train(command);
  }

  TemporaryFolder folder;
};

TEST_F(Files, EveryEncodingGivesTheRunOfTheCleanText) {
  std::string clean;
  std::string windows = "\xEF\xBB\xBF";
  std::u16string wide = u"\uFEFF";
  for (int i = 0; i < 20; ++i) {
    clean += "é日😀 one\n";
    windows += "é日😀 one\r\n";
    wide += u"é日😀 one\r\n";
  }
  const std::string little(reinterpret_cast<const char*>(wide.data()), 2 * wide.size());
  std::string big = little;
  for (std::size_t i = 0; i < big.size(); i += 2) std::swap(big[i], big[i + 1]);

  const std::vector<json> expected = train_on(clean);
  for (const std::string& saved : {windows, little, big})
    expect_same_run(train_on(saved), expected, 0);
  EXPECT_NE(train_on(windows, "--data-format bytes")[0]["loss"], expected[0]["loss"]);
  EXPECT_THAT([&] { train_on(little + 'x'); },
              testing::ThrowsMessage<std::runtime_error>(HasSubstr("middle of a letter")));
}

TEST_F(Files, RawIdsGiveTheRunOfTheirText) {
  const std::string text = read_file(fixture("gpt2/text.txt"));
  std::string narrow;
  std::string wide;
  for (const char byte : text) {
    narrow += {byte, 0};
    wide += {byte, 0, 0, 0};
  }
  const std::vector<json> expected = train_on(text);
  expect_same_run(train_on(narrow, "--data-format uint16 --vocab 256"), expected, 0);
  expect_same_run(train_on(std::string("\x88\xD8\x34\x01") + std::string(1020, 'h') + narrow,
                           "--data-format uint16 --vocab 256"),
                  expected, 0);
  expect_same_run(train_on(wide, "--data-format int32 --vocab 256"), expected, 0);
  EXPECT_THAT([&] { train_on("\x01\x02" + narrow, "--data-format uint16 --vocab 256"); },
              testing::ThrowsMessage<std::runtime_error>(HasSubstr("token 513")));
}

TEST_F(Files, ACorpusLargerThanMemoryTrains) {
  write_file(folder / "huge.bin", "");
  std::filesystem::resize_file(folder / "huge.bin", std::int64_t{1} << 40);  // sparse
  Words command = small_model() + words_of("--data-format uint16 --vocab 8 --val-fraction 0");
  command[2] = folder / "huge.bin";
  const std::vector<json> log = train(command);
  EXPECT_LT(log[5]["loss"], log[0]["loss"]);
}

TEST_F(Files, LinkedFoldersAreReadOnce) {
  const std::string text = read_file(fixture("gpt2/text.txt"));
  const std::vector<json> expected = train_on(text);
  const TemporaryFolder links;
  std::filesystem::create_directory_symlink(folder.path(), links / "texts");
  std::filesystem::create_directory_symlink(links.path(), folder / "back");
  Words command = small_model() + words_of("--steps 3 --no-shuffle");
  command[2] = links.path();
  expect_same_run(train(command), expected, 0);
}

TEST_F(Files, ResultsReplaceNeitherTheDataNorAPipe) {
  Words command = small_model();
  command[2] = folder / "data";
  write_file(command[2], read_file(fixture("gpt2/text.txt")));
  for (const char* flag : {"--log", "--trace"})
    expect_one_error(command + Words{flag, command[2]}, "would be overwritten");
  ASSERT_EQ(mkfifo((folder / "pipe").c_str(), 0600), 0);
  expect_one_error(command + Words{"--trace", folder / "pipe"}, "it must be a file");
  EXPECT_THROW(sg::save_safetensors(folder / "pipe", {}), sg::Error);
  EXPECT_TRUE(is_fifo(folder / "pipe"));
}

class ModelFolder : public testing::Test {
 protected:
  ModelFolder() {
    config["unknown"] = {1, 2};
    std::string text =
        "\xEF\xBB\xBF"
        R"({"python": [-Infinity, NaN, "\"NaN"],)";
    for (const char letter : config.dump(2).substr(1))
      text += letter == '\n' ? "\r\n" : std::string(1, letter);
    write_file(folder / "config.json", text);
  }
  double validation_loss() {
    return train(reference_run() + Words{"--init", folder.path(), "--steps", "0"})
        .back()["val_loss"];
  }
  Outcome generate(const Words& flags) {
    return run(program("generate") + Words{"--init", folder.path(), "--device", "cpu"} + flags);
  }

  /// Every byte, and three merges.
  void write_tokenizer() {
    json vocab;
    for (int byte = 0, spare = 256; byte < 256; ++byte) {
      const int letter = (byte > 32 && byte < 127) || (byte > 160 && byte != 173) ? byte : spare++;
      vocab[json::parse(fmt::format(R"("\u{:04x}")", letter)).get<std::string>()] = byte;
    }
    vocab.update({{"he", 256}, {"Ġt", 257}, {"Ġthe", 258}});
    write_file(folder / "vocab.json", vocab.dump());
    write_file(folder / "merges.txt", "#version: 0.2\r\nh e\r\nĠ t\r\nĠt he\r\n");
    sg::save_safetensors(folder / "model.safetensors", weights);
  }

  TemporaryFolder folder;
  json config = json::parse(read_file(fixture("gpt2/config.json")));
  sg::StateDict weights = sg::load_safetensors(fixture("gpt2/model.safetensors"));
  double expected = pytorch()["val_loss_before"];
};

TEST_F(ModelFolder, LoadsWithoutThePrefixWithOldMasksAndWithEitherNameOfTheHead) {
  sg::StateDict bare;
  for (const auto& [name, tensor] : weights)
    bare[name.substr(std::string("transformer.").size())] = tensor;
  bare["h.0.attn.bias"] = sg::ones({1, 1, 4, 4}, {.dtype = sg::boolean});
  bare["h.0.attn.masked_bias"] = sg::tensor(-1e4);
  bare["lm_head.weight"] = bare["wte.weight"];
  for (const char* dropped : {"", "wte.weight"}) {
    bare.erase(dropped);
    sg::save_safetensors(folder / "model.safetensors", bare);
    EXPECT_NEAR(validation_loss(), expected, 1e-5);
  }
}

TEST_F(ModelFolder, AHeadOfItsOwnIsRefused) {
  weights["lm_head.weight"] = weights["transformer.wte.weight"] * 2;
  sg::save_safetensors(folder / "model.safetensors", weights);
  expect_one_error(reference_run() + Words{"--init", folder.path()}, "lm_head.weight differs");
}

TEST_F(ModelFolder, AnExportMustNotContradictWhatTheFolderHolds) {
  const Words command = small_model() + Words{"--export", folder.path()};
  write_tokenizer();
  expect_one_error(command, "holds a tokenizer");
  write_file(folder / "model.safetensors.index.json", "{}");
  expect_one_error(command, "in several files");
}

TEST_F(ModelFolder, ItsTokenizerReplacesAnotherAndIsFoundFromACheckpoint) {
  write_tokenizer();
  const TemporaryFolder results;
  std::filesystem::create_directory(results / "model");
  write_file(results / "model/added_tokens.json", R"({"the": 7})");
  ASSERT_EQ(run(small_model() + Words{"--init", folder.path(), "--tokenizer", "gpt2", "--export",
                                      results / "model", "--save", results / "run"})
                .status,
            0);
  const auto ids_from = [&](const char* name, const Words& more = {}) {
    return generate(Words{"--init", results / name, "--prompt", " the", "--tokens", "0", "--ids"} +
                    more);
  };
  EXPECT_EQ(ids_from("model").out, "258\n");
  EXPECT_EQ(ids_from("run").out, "258\n");
  std::filesystem::remove(folder / "vocab.json");
  EXPECT_THAT(ids_from("run").err, HasSubstr("--tokenizer-from"));
  EXPECT_EQ(ids_from("run", {"--tokenizer-from", results / "model"}).out, "258\n");
}

TEST_F(ModelFolder, AddedTokensAreNeverSplit) {
  write_tokenizer();
  write_file(folder / "added_tokens.json", R"({"[P]": 257, "[P]x": 258})");
  EXPECT_EQ(generate(words_of("--prompt a[P][P]x[P --tokens 0 --ids")).out, "97 257 258 91 80\n");
  EXPECT_EQ(generate(words_of("--prompt a[P]x --tokens 0")).out, "a[P]x\n");
  write_file(folder / "added_tokens.json", R"({"[P]": 99999})");
  EXPECT_THAT(generate({}).err, HasSubstr("the tokenizer has 100000 ids"));
}

TEST_F(ModelFolder, LoadsSixteenBitWeightsFromSeveralFiles) {
  std::map<std::string, sg::StateDict> files;
  json index;
  for (const auto& [name, tensor] : weights) {
    const bool first = index["weight_map"].size() % 2 == 0;
    const std::string file = index["weight_map"][name] = first ? "a.safetensors" : "b.safetensors";
    files[file][name] = tensor.to(first ? sg::float16 : sg::bfloat16);
  }
  for (const auto& [name, tensors] : files) sg::save_safetensors(folder / name, tensors);
  write_file(folder / "model.safetensors.index.json", index.dump());
  EXPECT_NEAR(validation_loss(), expected, 0.01);
  std::filesystem::remove(folder / "b.safetensors");
  expect_one_error(reference_run() + Words{"--init", folder.path()}, "b.safetensors: No such file");
}

TEST_F(ModelFolder, TheTokenizerMergesByPriorityWithinWords) {
  write_tokenizer();
  const auto ids = [&](const std::string& prompt) {
    return generate({"--prompt", prompt, "--tokens", "0", "--ids"}).out;
  };
  EXPECT_EQ(ids("the the"), "116 256 258\n");
  EXPECT_EQ(ids("é  theh'e"), "195 169 32 258 104 39 101\n");
  EXPECT_EQ(generate({"--prompt", " the 日😀", "--tokens", "0"}).out, " the 日😀\n");
  EXPECT_THAT(generate({"--prompt", "ab\xFF"}).err, HasSubstr("not valid UTF-8 near byte 2"));

  const TemporaryFolder exported;
  train(on_text() + Words{"--init", folder.path(), "--tokenizer", "gpt2", "--steps", "1",
                          "--export", exported.path()});
  EXPECT_EQ(read_file(exported / "vocab.json"), read_file(folder / "vocab.json"));
  write_file(folder / "merges.txt", "h x\n");
  EXPECT_THAT(generate({}).err, HasSubstr("'hx', which the vocabulary lacks"));
}

TEST_F(ModelFolder, GenerationFollowsItsFlagsOnAnyLayout) {
  write_tokenizer();
  const auto ids = [&](const std::string& flags) {
    return generate(words_of("--prompt abc --tokens 30 --ids " + flags)).out;
  };
  const std::string greedy = ids("--temperature 0");
  EXPECT_EQ(words_of(greedy).size(), 33);
  EXPECT_EQ(ids("--top-k 1 --seed 5"), greedy);
  EXPECT_EQ(ids("--temperature 0 --ranks 4 --tp 2 --pp 2"), greedy);
  EXPECT_EQ(ids("--seed 1"), ids("--seed 1"));
  EXPECT_NE(ids("--seed 1"), ids("--seed 2"));
}

}  // namespace
