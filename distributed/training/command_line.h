#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardgrad/distributed/training/settings.h"

namespace shardgrad::training {

/// A program's flags, each of which fills a variable. The variable's value until then is the
/// default. A name without dashes is a required argument.
class CommandLine {
 public:
  explicit CommandLine(const std::string& description, const std::string& examples = {});
  CommandLine(const CommandLine&) = delete;
  CommandLine& operator=(const CommandLine&) = delete;
  ~CommandLine();

  /// The flags that all trainers share.
  void add(Settings& settings);
  /// Only the layout's flags, without `--accumulate`, for a program without a `Trainer`.
  void add(Layout& layout);

  /// Starts a section of the help.
  void section(const std::string& title) { section_ = title; }
  /// Adds a flag that takes a whole number from `least` to `most`. The help shows the default only
  /// if it is at least `least`.
  void integer(const std::string& name, std::int64_t& value, const std::string& help,
               std::int64_t least = 1, std::int64_t most = 1 << 30);
  /// Adds a flag that takes a number from `least` to `most`.
  void real(const std::string& name, double& value, const std::string& help, double least = 0,
            double most = 1e30);
  /// Adds a flag that takes a text, which cannot be empty. The help calls that text `kind`.
  void text(const std::string& name, std::string& value, const std::string& help,
            const std::string& kind = "PATH");
  /// Adds a flag that takes one of the `allowed` words.
  void choice(const std::string& name, std::string& value, const std::string& help,
              const std::vector<std::string>& allowed);
  /// Adds a flag without a value, which sets `value` to true.
  void toggle(const std::string& name, bool& value, const std::string& help);
  /// Adds a flag that takes several texts, and may be repeated.
  void list(const std::string& name, std::vector<std::string>& values, const std::string& help,
            const std::string& kind = "PATH");
  /// Collects a command to run: the first word that is not a flag, and all that follow it.
  void command(std::vector<std::string>& words);
  /// Makes it an error to leave out a flag that has been added.
  void require(const std::string& name);

  /// Fills the variables. Returns an exit status if the program should stop: 0 after printing the
  /// help, and 2 after printing an error.
  std::optional<int> parse(int argc, const char* const* argv);
  /// After `parse`: whether the user typed this flag, such as `--steps`.
  bool given(const std::string& name) const;

 private:
  struct Parser;

  std::unique_ptr<Parser> parser_;
  std::string section_ = "Options";
  Layout* layout_ = nullptr;
};

}  // namespace shardgrad::training
