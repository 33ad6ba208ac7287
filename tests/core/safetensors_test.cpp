#include "shardgrad/core/safetensors.h"

#include "support/checks.h"

namespace {

namespace fs = std::filesystem;
using support::fails_with;
using support::identical;

constexpr std::array every_dtype{sg::boolean, sg::uint8,    sg::int32,   sg::int64,
                                 sg::float16, sg::bfloat16, sg::float32, sg::float64};

std::string length_field(std::uint64_t length) {
  std::string bytes;
  for (int i = 0; i < 8; ++i) bytes += static_cast<char>(length >> (8 * i));
  return bytes;
}

std::string file_of(const std::string& header, std::size_t data_bytes) {
  return length_field(header.size()) + header + std::string(data_bytes, '\2');
}

std::string entry(const std::string& name, const std::string& shape, const std::string& offsets,
                  const std::string& dtype = "F32") {
  return '"' + name + R"(":{"dtype":")" + dtype + R"(","shape":[)" + shape +
         R"(],"data_offsets":[)" + offsets + "]}";
}

class Safetensors : public testing::Test {
 protected:
  testing::AssertionResult refused(const std::string& contents, std::string_view reason) const {
    support::write_file(path, contents);
    return fails_with([&] { sg::load_safetensors(path); }, {"model.safetensors", reason});
  }
  testing::AssertionResult refused(const std::string& entries, std::size_t data_bytes,
                                   std::string_view reason) const {
    return refused(file_of('{' + entries + '}', data_bytes), reason);
  }

  support::TemporaryFolder folder;
  fs::path path = folder / "model.safetensors";
};

TEST_F(Safetensors, RoundTripsEmptyScalarTiedAndStridedTensorsOfEveryDtype) {
  const sg::Tensor tied = sg::randn({3, 2}, {.requires_grad = true});
  sg::StateDict saved{{"empty", sg::zeros({2, 0})},
                      {"empty too", sg::zeros({2, 0})},
                      {"scalar", sg::tensor(2.5)},
                      {"embedding", tied},
                      {"head", tied},
                      {"transposed", tied.transpose(0, 1)},
                      {"row \"é\"", tied[1]}};
  for (const sg::DType dtype : every_dtype) saved[to_string(dtype)] = sg::arange(3).to(dtype);
  sg::save_safetensors(path, saved, {{"step", "12"}});

  const sg::StateDict loaded = sg::load_safetensors(path);
  EXPECT_EQ(loaded.size(), saved.size());
  for (const auto& [name, tensor] : saved) EXPECT_TRUE(identical(loaded.at(name), tensor)) << name;
  EXPECT_EQ(sg::SafetensorsFile(path).metadata().at("step"), "12");
  const sg::detail::SafetensorsReader reader(path);
  for (const auto& [name, found] : reader.entries())
    EXPECT_EQ(found.offset % element_size(found.dtype), 0) << name;
}

TEST_F(Safetensors, WritesTheBytesThatTheFormatPrescribes) {
  sg::save_safetensors(path, {{"a", sg::full({3}, 2, {.dtype = sg::uint8})}});
  EXPECT_EQ(support::read_file(path),
            file_of(R"({"a":{"data_offsets":[0,3],"dtype":"U8","shape":[3]}}   )", 3));
  sg::save_safetensors(path, {});
  EXPECT_EQ(support::read_file(path), file_of("{}      ", 0));
  EXPECT_TRUE(sg::load_safetensors(path).empty());
}

TEST_F(Safetensors, ReadsWhatTheReferencePackageWrote) {
  const sg::SafetensorsFile file(support::fixture("modules.safetensors"));
  for (const sg::DType dtype : every_dtype) {
    EXPECT_TRUE(identical(file.read("dtype." + to_string(dtype)),
                          sg::tensor({{0, 1, 2}, {3, 4, 5}}).to(dtype)));
  }
  EXPECT_EQ(file.metadata().at("format"), "pt");
  EXPECT_EQ(file.shape("dtype.bool"), (sg::Shape{2, 3}));
  EXPECT_FALSE(file.contains("absent"));
  EXPECT_TRUE(fails_with([&] { file.read("absent"); }, {"modules.safetensors", "'absent'"}));
}

TEST_F(Safetensors, ReadsAnyNonZeroByteAsTrue) {
  support::write_file(path, file_of('{' + entry("a", "3", "0,3", "BOOL") + '}', 3));
  EXPECT_EQ(sg::load_safetensors(path).at("a").sum().item(), 3);
}

TEST_F(Safetensors, RefusesTruncationAtEveryByte) {
  const std::string whole = file_of('{' + entry("a", "2", "0,8") + '}', 8);
  for (std::size_t size = 0; size < whole.size(); ++size)
    EXPECT_TRUE(refused(whole.substr(0, size), "truncated")) << size;
}

TEST_F(Safetensors, RefusesTensorsThatDoNotTileTheData) {
  const std::string a = entry("a", "2", "0,8");
  EXPECT_TRUE(refused(a + ',' + entry("b", "2", "4,12"), 12, "'b' overlaps"));
  EXPECT_TRUE(refused(a + ',' + entry("b", "2", "0,8"), 8, "'b' overlaps"));
  EXPECT_TRUE(refused(a + ',' + entry("b", "1", "12,16"), 16, "gap before 'b'"));
  EXPECT_TRUE(refused(a, 11, "3 bytes follow"));
}

TEST_F(Safetensors, RefusesDuplicateKeys) {
  EXPECT_TRUE(
      refused(entry("a", "1", "0,4") + ',' + entry("a", "1", "0,4"), 4, "duplicate key 'a'"));
  EXPECT_TRUE(refused(R"("a":{"dtype":"F32","dtype":"I32"})", 0, "duplicate key 'dtype'"));
}

TEST_F(Safetensors, RefusesWrongSizes) {
  EXPECT_TRUE(refused(entry("a", "3", "0,8"), 8, "'a' has the wrong size"));
  EXPECT_TRUE(refused(entry("a", "2", "8,0"), 8, "'a' has the wrong size"));
  EXPECT_TRUE(refused(entry("a", "2", "8"), 8, "'a': data_offsets is not a pair"));
  for (const char* shape : {"-2", "2.0", "\"2\"", "18446744073709551615"})
    EXPECT_TRUE(refused(entry("a", shape, "0,8"), 8, "'a': shape is not a list of sizes"));
  EXPECT_TRUE(refused(entry("a", "4294967296,4294967296", "0,0"), 0, "'a' has too many elements"));
  EXPECT_TRUE(refused(entry("a", "1,1,1,1,1,1,1,1,1", "0,4"), 4, "'a' has 9 dimensions"));
}

TEST_F(Safetensors, RefusesAHeaderOver100MB) {
  EXPECT_TRUE(refused(length_field(100'000'001) + "{}", "over the limit of 100 MB"));
  EXPECT_TRUE(refused(length_field(~std::uint64_t{0}) + "{}", "over the limit of 100 MB"));
}

TEST_F(Safetensors, RefusesMalformedHeaders) {
  EXPECT_TRUE(refused(file_of("", 0), "not a JSON object"));
  EXPECT_TRUE(refused(file_of("[]", 0), "not a JSON object"));
  EXPECT_TRUE(refused(file_of("{} x", 0), "not valid JSON"));
  EXPECT_TRUE(refused(file_of(std::string("{}\0x", 4), 0), "zero byte"));
  EXPECT_TRUE(refused("\"\xFF\":1", 0, "not valid JSON"));
  EXPECT_TRUE(refused("\"a\":" + std::string(100'000, '['), 0, "nested too deeply"));
  EXPECT_TRUE(refused(R"("a":1)", 0, "'a' has no dtype"));
  EXPECT_TRUE(refused(entry("a", "1", "0,1", "F8_E4M3"), 1, "unsupported dtype F8_E4M3"));
  EXPECT_TRUE(refused(R"("__metadata__":{"step":1})", 0, "strings to strings"));
}

TEST_F(Safetensors, SaysWhatAFileOfAnotherKindIs) {
  EXPECT_TRUE(refused("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"));
  EXPECT_TRUE(refused("PK\3\4archive/data.pkl", "zip archive"));
  EXPECT_TRUE(refused("\x1F\x8B\x08\x08model", "gzip"));
  EXPECT_TRUE(refused("<!DOCTYPE html>", "it is text"));
  EXPECT_TRUE(fails_with([&] { sg::load_safetensors(folder.path()); }, {"not a regular file"}));
  EXPECT_TRUE(fails_with([&] { sg::load_safetensors(folder / "absent"); }, {"absent", "No such"}));
}

TEST_F(Safetensors, RefusesToWriteWhatCouldNotBeRead) {
  const auto save = [&](const std::string& name, const sg::Tensor& tensor) {
    return [=, this] { sg::save_safetensors(path, {{name, tensor}}); };
  };
  EXPECT_TRUE(fails_with(save("__metadata__", sg::ones({1})), {"cannot be named"}));
  EXPECT_TRUE(fails_with(save("\xFF", sg::ones({1})), {"UTF-8"}));
  EXPECT_TRUE(fails_with(save("bias", {}), {"'bias' is undefined"}));
  EXPECT_TRUE(fs::is_empty(folder.path()));
  EXPECT_TRUE(fails_with([&] { sg::save_safetensors(folder / "absent/a", {}); },
                         {"cannot write", "absent/a"}));
}

TEST_F(Safetensors, AFailedSaveLeavesTheOldFileAndNothingElse) {
  sg::save_safetensors(path, {{"a", sg::ones({2})}});
  const auto fetch = [](const std::string&) -> sg::detail::Array { throw sg::Error("rank lost"); };
  EXPECT_TRUE(fails_with(
      [&] { sg::detail::write_safetensors(path, {{"a", {sg::float32, {2}}}}, {}, fetch); },
      {"rank lost"}));
  EXPECT_TRUE(identical(sg::load_safetensors(path).at("a"), sg::ones({2})));
  EXPECT_EQ(std::distance(fs::directory_iterator(folder.path()), {}), 1);
}

TEST(StreamSafetensors, MakesOneTensorAtATimeAndKeepsTheOldFileAfterAWrongOne) {
  const support::TemporaryFolder folder;
  std::string order;
  const auto make = [&](const std::string& name) {
    order += name;
    return sg::tensor({{1.0, 2.0}, {3.0, 4.0}}).transpose(0, 1);
  };
  sg::stream_safetensors(folder / "file",
                         {{"b", {{2, 2}, sg::bfloat16}}, {"a", {{2, 2}, sg::bfloat16}}}, make);
  EXPECT_EQ(order, "ab");
  EXPECT_TRUE(fails_with([&] { sg::stream_safetensors(folder / "file", {{"b", {{4}}}}, make); },
                         {"'b' should have the shape [4], got [2, 2]"}));
  EXPECT_TRUE(identical(sg::load_safetensors(folder / "file").at("b"),
                        sg::tensor({{1.0, 3.0}, {2.0, 4.0}}, {.dtype = sg::bfloat16})));
}

}  // namespace
