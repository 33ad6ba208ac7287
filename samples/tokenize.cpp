// Turns text into a .npy file of token ids. train_gpt maps such a file into memory, and so need not
// tokenize the text at each start.

#include "text/corpus.h"
#include "text/data_files.h"
#include "text/encoder.h"
#include "text/token_file.h"

namespace samples {
namespace {

namespace fs = std::filesystem;

void expect_harmless(const std::string& out, const std::string& folder,
                     const std::vector<std::string>& data) {
  for (const std::string& input : data)
    require(!Corpus::would_read(input, out),
            "{} is text under --data {}, and would be overwritten or read", out, input);
  for (const char* name : Tokenizer::file_names) {
    std::error_code absent;
    require(!equivalent(fs::path(folder) / name, out, absent),
            "{} is a file of the tokenizer, and would be overwritten", out);
  }
}

void tokenize(const std::string& folder, const std::vector<std::string>& data,
              const std::string& out) {
  expect_harmless(out, folder, data);
  const Tokenizer tokenizer = Tokenizer::load(folder);
  // All files are listed first, so that a wrong input is refused before any work.
  std::vector<std::pair<fs::path, bool>> files;
  for (const std::string& path : data) {
    for (const fs::path& file : data_files(path)) {
      require(!find_id_layout(file), "{} holds ids already", file.string());
      files.emplace_back(file, file != path);
    }
  }
  TextEncoder encoder(tokenizer);
  NpyWriter writer(out, tokenizer.vocab());
  for (const auto& [file, in_folder] : files) {
    const std::string name = file;
    for_each_text_part(file, in_folder, [&](std::string_view part, bool last) {
      writer.append(encoder.encode(part, name, last));
    });
  }
  writer.commit();
  fmt::print("{} ids in {}\n", writer.size(), out);
}

}  // namespace
}  // namespace samples

int main(int argc, char** argv) {
  std::string folder;
  std::vector<std::string> data;
  std::string out;
  sg::training::CommandLine flags(
      "Writes the ids of a text, with no special tokens added.",
      "  tokenize --init SmolLM2-135M/ --data books/ --out books.npy\n");
  flags.text("--init", folder, "A folder with a tokenizer.json, or vocab.json and merges.txt");
  flags.list("--data", data, "Text files or folders, which are joined in order");
  flags.text("--out", out, "The .npy to write");
  for (const char* name : {"--init", "--data", "--out"}) flags.require(name);
  if (const auto status = flags.parse(argc, argv)) return *status;
  try {
    samples::tokenize(folder, data, out);
  } catch (const std::exception& error) {
    fmt::print(stderr, "error: {}\n", error.what());
    return 1;
  }
  return 0;
}
