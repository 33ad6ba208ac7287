#include "support/gpt_runs.h"

#include <fmt/core.h>

#include "support/checks.h"

namespace support {

using nlohmann::json;

const json& pytorch() {
  static const json expected = json::parse(read_file(fixture("gpt2/expected.json")));
  return expected;
}

Words on_text() {
  return program("train_gpt") +
         Words{"--data", fixture("gpt2/text.txt"), "--sample", "4", "--device", "cpu"};
}

Words reference_run() {
  Words words = on_text() + Words{"--init", fixture("gpt2"), "--no-shuffle"};
  for (const auto& [flag, value] : pytorch()["flags"].items())
    words = words + Words{"--" + flag, value.dump()};
  return words;
}

Words small_model() {
  return on_text() + Words{"--layers", "2", "--width",  "16", "--context", "8",
                           "--steps",  "6", "--warmup", "2",  "--lr",      "0.01"};
}

static void expect_relative(const json& actual, const json& expected, double tolerance,
                            const std::string& what) {
  EXPECT_NEAR(actual.get<double>(), expected.get<double>(),
              tolerance * std::abs(expected.get<double>()))
      << what;
}

void expect_same_run(const std::vector<json>& log, const json& steps, const json& val_loss,
                     double tolerance) {
  ASSERT_EQ(log.size(), steps.size() + 1);
  for (std::size_t i = 0; i < steps.size(); ++i) {
    EXPECT_EQ(log[i]["step"], steps[i].value("step", i + 1));
    for (const char* key : {"loss", "grad_norm", "lr"})
      expect_relative(log[i][key], steps[i][key], tolerance,
                      fmt::format("{} of step {}", key, i + 1));
  }
  expect_relative(log.back()["val_loss"], val_loss, tolerance, "val_loss");
}

void expect_same_run(const std::vector<json>& log, const std::vector<json>& expected,
                     double tolerance) {
  expect_same_run(log, std::vector(expected.begin(), expected.end() - 1),
                  expected.back()["val_loss"], tolerance);
}

void expect_same_bits(std::vector<nlohmann::json> log, std::vector<nlohmann::json> expected) {
  ASSERT_EQ(log.size(), expected.size());
  ASSERT_TRUE(!log.empty() && log.back()["weights_hash"].is_string());
  for (std::size_t i = 0; i < log.size(); ++i) {
    for (const char* varying : {"ms", "peak_bytes"}) {
      log[i].erase(varying);
      expected[i].erase(varying);
    }
    ASSERT_EQ(log[i].dump(), expected[i].dump());
  }
}

void expect_one_error(const Words& command, const std::string& cause) {
  const Outcome outcome = run(command);
  EXPECT_TRUE(outcome.status == 1 || outcome.status == 2) << outcome.status << ": " << outcome.err;
  EXPECT_THAT(outcome.err, testing::HasSubstr(cause));
  EXPECT_EQ(outcome.err.find("error: "), outcome.err.rfind("error: ")) << outcome.err;
}

}  // namespace support
