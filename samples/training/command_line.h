#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace CLI {  // NOLINT(readability-identifier-naming)
class App;
}

namespace samples {

/// A program's flags. It keeps CLI11, whose header is slow to compile, in one source file.
class CommandLine {
 public:
  CommandLine(const std::string& description, const std::string& examples);
  CommandLine(const CommandLine&) = delete;
  CommandLine& operator=(const CommandLine&) = delete;
  ~CommandLine();

  /// Starts a section of the help.
  void section(const std::string& title) { section_ = title; }

  // A variable's value at this point is the default. A name without dashes is a required argument.
  void integer(const std::string& name, std::int64_t& value, const std::string& help,
               std::int64_t least = 1, std::int64_t most = 1 << 30);
  void real(const std::string& name, double& value, const std::string& help, double least = 0,
            double most = 1e30);
  void text(const std::string& name, std::string& value, const std::string& help,
            const std::string& kind = "PATH");
  void choice(const std::string& name, std::string& value, const std::string& help,
              const std::vector<std::string>& allowed);
  void required_list(const std::string& name, std::vector<std::string>& values,
                     const std::string& help);
  /// The first word that is not a flag, and all that follow it.
  void command(std::vector<std::string>& words);
  void toggle(const std::string& name, bool& value, const std::string& help);

  /// Returns an exit status if the program should stop: after printing the help, or an error.
  std::optional<int> parse(int argc, char** argv);
  bool given(const std::string& name) const;

 private:
  std::unique_ptr<CLI::App> app_;
  std::string section_ = "Options";
};

}  // namespace samples
