// Files of ids, as the corpus reads them and as tokenize writes them.

#include "folders.h"
#include "text/corpus.h"
#include "text/files.h"

namespace {

using namespace support;
using samples::Corpus;
using testing::HasSubstr;
using Ids = std::vector<std::int64_t>;

std::string packed(const Ids& numbers, std::size_t width) {
  std::string bytes;
  for (const std::int64_t& number : numbers)
    bytes.append(reinterpret_cast<const char*>(&number), width);
  return bytes;
}

std::string npy(const std::string& type, const std::string& shape,
                const std::string& order = "False", char version = 1) {
  const std::string header =
      fmt::format("{{'descr': '{}', 'fortran_order': {}, 'shape': ({}), }}\n", type, order, shape);
  return "\x93NUMPY" + std::string{version, 0} +
         packed({std::ssize(header)}, version == 1 ? 2 : 4) + header;
}

std::string llm_c(Ids header) {
  header.resize(256);
  return packed(header, 4);
}

class TokenFiles : public testing::Test {
 protected:
  static Ids ids_in(const std::string& path, const std::string& format = "text") {
    const Corpus corpus({path}, format, {});
    return corpus.tokens(0, corpus.size()).to_vector<std::int64_t>();
  }
  Ids read(const std::string& contents, const std::string& format = "text") const {
    write_file(file, contents);
    return ids_in(file, format);
  }
  Outcome tokenize(const Words& data, const std::string& out) const {
    return run(program("tokenize") + Words{"--init", qwen.path(), "--out", out, "--data"} + data);
  }

  TemporaryFolder folder;
  TokenizerFolder qwen{"qwen"};
  std::string file = folder / "file";
};

TEST_F(TokenFiles, AreKnownByTheirHeaders) {
  for (const std::string type : {"|u1", "|i1", "<u2", "<i2", "<u4", "<i4", "<u8", "<i8"}) {
    const std::size_t width = type[2] - '0';
    const std::int64_t extreme =
        type[1] == 'i' ? -3 : (std::int64_t{1} << std::min<std::size_t>(8 * width, 40)) - 1;
    const Ids ids{1, 2, extreme, 4};
    EXPECT_EQ(read(npy(type, "4,") + packed(ids, width)), ids) << type;
    EXPECT_EQ(read(npy(type, "2, 2", "False", 3) + packed(ids, width), "int32"), ids) << type;
  }
  EXPECT_EQ(read(llm_c({20240520, 1, 2}) + packed({7, 65535}, 2)), (Ids{7, 65535}));
  EXPECT_EQ(read(llm_c({20240801, 7, 2}) + packed({7, 128000}, 4), "uint16"), (Ids{7, 128000}));
  EXPECT_EQ(ids_in(file, "bytes").size(), 1032);

  write_file(folder / "more", "ab");
  EXPECT_EQ(ids_in(folder.path()), (Ids{7, 128000, 'a', 'b'}));
  EXPECT_TRUE(Corpus::holds_ids({folder.path()}));
  EXPECT_FALSE(Corpus::holds_ids({folder / "more"}));
  EXPECT_TRUE(fails_with([&] { Corpus({file}, "text", {}).survey(0, 2, 128000); },
                         {"file has token 128000"}));
}

TEST_F(TokenFiles, AnythingElseInThemIsRefusedByName) {
  const std::string eight(8, '\0');
  const std::vector<std::pair<std::string, std::string>> causes{
      {npy("<f4", "2,") + eight, "dtype '<f4'"},
      {npy(">i4", "2,") + eight, "dtype '>i4'"},
      {npy("<u2", "2, 2", "True") + eight, "fortran_order"},
      {npy("<u2", "4,", "False", 4) + eight, "version 4"},
      {npy("<u2", "5,") + eight, "its 5 ids"},
      {npy("<u2", "5,").substr(0, 20), "ends within"},
      {llm_c({20240520, 1, 5}) + eight, "its 5 ids"},
      {llm_c({20240801, 8, 2}) + eight, "version 8"}};
  for (const auto& bad : causes)
    EXPECT_TRUE(fails_with([&] { read(bad.first); }, {file, bad.second}));
}

TEST_F(TokenFiles, ConversationsAreToldFromText) {
  write_file(file, "{ a \"prompt\"\n\"completion\"");
  EXPECT_EQ(Corpus::find_conversations({folder.path()}), std::nullopt);
  write_file(folder / "chats", "\xEF\xBB\xBF\r\n{\"messages\": []}\r\n");
  EXPECT_EQ(Corpus::find_conversations({folder.path()}), folder / "chats");
}

TEST_F(TokenFiles, TokenizeReadsLongTextsInAnyEncoding) {
  std::string clean;
  std::string windows;
  std::u16string wide = u"\uFEFF";
  // Eleven bytes and seven units, so that the reader's parts end at every place of a line.
  for (int i = 0; i < 270'000; ++i) {
    clean += "é😀a\r \n";
    windows += "é😀a\r \r\n";
    if (i < 140'000) wide += u"é😀a\r\r\n";
  }
  write_file(file, windows);
  write_file(folder / "wide", {reinterpret_cast<const char*>(wide.data()), 2 * wide.size()});
  std::string narrow;
  for (int i = 0; i < 140'000; ++i) narrow += "é😀a\r\n";
  EXPECT_TRUE(samples::read_text(folder / "wide") == narrow);

  write_file(folder / "short", "the end");
  ASSERT_EQ(tokenize({file, folder / "short"}, folder / "ids.npy").status, 0);
  Ids expected;
  for (const std::string& text : {clean, std::string("the end")}) {
    for (const std::int32_t id : qwen.load().encode(text, "text")) expected.push_back(id);
  }
  EXPECT_TRUE(ids_in(folder / "ids.npy") == expected);
}

TEST_F(TokenFiles, TokenizeReplacesNoInputAndLeavesNoHalfResult) {
  write_file(file, "ab\xFF");
  EXPECT_THAT(tokenize({file}, file).err, HasSubstr("would be overwritten"));
  EXPECT_THAT(tokenize({folder.path()}, folder / "new").err, HasSubstr("would be overwritten"));
  EXPECT_THAT(tokenize({file}, qwen / "tokenizer.json").err, HasSubstr("would be overwritten"));

  write_file(folder / "ids.npy", "old");
  const Outcome failed = tokenize({file}, folder / "ids.npy");
  EXPECT_EQ(failed.status, 1);
  EXPECT_THAT(failed.err, HasSubstr("not valid UTF-8 near byte 2"));
  EXPECT_EQ(read_file(folder / "ids.npy"), "old");
  EXPECT_EQ(std::ranges::distance(std::filesystem::directory_iterator(folder.path())), 2);
}

}  // namespace
