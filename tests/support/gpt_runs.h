#pragma once

#include "support/process.h"

// Command lines of train_gpt on the CPU. A later flag overrides an earlier one.
namespace support {

Words on_text();
Words small_model();
/// The run that the fixture's script made in PyTorch, and what it logged.
Words reference_run();
const nlohmann::json& pytorch();

void expect_same_run(const std::vector<nlohmann::json>& log, const nlohmann::json& steps,
                     const nlohmann::json& val_loss, double tolerance);

/// Against another run's log.
void expect_same_run(const std::vector<nlohmann::json>& log,
                     const std::vector<nlohmann::json>& expected, double tolerance);

/// Two logs of --exact: all but the times and the memory is equal.
void expect_same_bits(std::vector<nlohmann::json> log, std::vector<nlohmann::json> expected);

/// The command fails, and says so once.
void expect_one_error(const Words& command, const std::string& cause);

}  // namespace support
