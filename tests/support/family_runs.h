#pragma once

#include "support/gpt_runs.h"

// The models of tests/fixtures/families, and what transformers and peft make of them.
namespace support {

inline const nlohmann::json& transformers() {
  static const auto expected = nlohmann::json::parse(read_file(fixture("families/expected.json")));
  return expected;
}

inline Words family_run(const std::string& family) {
  return reference_run() + Words{"--init", fixture("families/" + family)};
}

/// Qwen2 on conversations, without the adapter that the recorded run has.
inline Words chat_run() {
  Words command = family_run("qwen2") + words_of("--data-format chat --context 64");
  command[2] = fixture("families/conversations.jsonl");
  return command;
}

inline Words chat_run_with_adapter() {
  return chat_run() + Words{"--adapter", fixture("families/qwen2_adapter")};
}

inline void expect_recorded_run(const Words& command, const std::string& name,
                                double tolerance = 1e-4) {
  expect_same_run(train(command), transformers()[name]["steps"], transformers()[name]["val_loss"],
                  tolerance);
}

inline double validation_loss_of(const Words& command) {
  return train(command + Words{"--steps", "0"}).back()["val_loss"];
}

/// The last line of `generate --json`, for the recorded prompt and without sampling.
inline nlohmann::json generated(const std::string& model, const Words& flags = {}) {
  const Outcome outcome =
      run(program("generate") + Words{"--init", model, "--prompt", "each rank"} +
          words_of("--device cpu --tokens 40 --temperature 0 --json") + flags);
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  return nlohmann::json::parse(outcome.out.substr(outcome.out.rfind("{\"ids\"")));
}

/// A copy of a fixture's folder, in which a JSON file can be changed.
class ChangedCopy : public TemporaryFolder {
 public:
  ChangedCopy(const std::string& name, const std::string& file, const nlohmann::json& patch) {
    std::filesystem::copy(fixture(name), path());
    nlohmann::json json = nlohmann::json::parse(read_file(path() / file));
    json.merge_patch(patch);
    write_file(path() / file, json.dump());
  }
};

}  // namespace support
