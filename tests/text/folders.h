#pragma once

#include "support/process.h"
#include "text/tokenizer.h"

namespace support {

/// What tests/fixtures/make_text.py wrote.
inline nlohmann::json text_fixture(const std::string& name) {
  return nlohmann::json::parse(read_file(fixture("text/" + name + ".json")));
}

/// A folder with a tokenizer.json.
class TokenizerFolder : public TemporaryFolder {
 public:
  explicit TokenizerFolder(const std::string& family) {
    write("tokenizer.json", text_fixture(family));
  }

  void write(const std::string& name, const nlohmann::json& contents) const {
    write_file(*this / name, contents.dump());
  }
  samples::Tokenizer load() const { return samples::Tokenizer::load(path()); }
};

}  // namespace support
