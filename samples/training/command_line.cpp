#include "training/command_line.h"

#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <charconv>

namespace samples {
namespace {

/// CLI11's own conversion takes "010" for 8, and lets NaN through a range.
template <class T>
CLI::Option* add_number(CLI::App& app, const std::string& name, T& value, const std::string& help,
                        T least, T most) {
  const auto store = [=, &value](const std::string& text) {
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (error == std::errc() && *end == '\0' && value >= least && value <= most) return;
    const char* kind = std::is_integral_v<T> ? "a whole number" : "a number";
    throw CLI::ValidationError(
        name, fmt::format("expected {} from {} to {}, got '{}'", kind, least, most, text));
  };
  CLI::Option* option = app.add_option_function<std::string>(name, store, help)
                            ->type_name(std::is_integral_v<T> ? "N" : "X");
  return value < least ? option : option->default_str(fmt::format("{}", value));
}

}  // namespace

CommandLine::CommandLine(const std::string& description, const std::string& examples)
    : app_(std::make_unique<CLI::App>(description)) {
  app_->footer("Examples:\n" + examples);
  app_->option_defaults()->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
}

CommandLine::~CommandLine() = default;

void CommandLine::integer(const std::string& name, std::int64_t& value, const std::string& help,
                          std::int64_t least, std::int64_t most) {
  add_number(*app_, name, value, help, least, most)->group(section_);
}

void CommandLine::real(const std::string& name, double& value, const std::string& help,
                       double least, double most) {
  add_number(*app_, name, value, help, least, most)->group(section_);
}

void CommandLine::text(const std::string& name, std::string& value, const std::string& help,
                       const std::string& kind) {
  app_->add_option(name, value, help)
      ->check([](const std::string& given) { return given.empty() ? "it cannot be empty" : ""; })
      ->type_name(kind)
      ->group(section_);
}

void CommandLine::choice(const std::string& name, std::string& value, const std::string& help,
                         const std::vector<std::string>& allowed) {
  app_->add_option(name, value, help)
      ->check(CLI::IsMember(allowed))
      ->type_name("")
      ->default_str(value)
      ->required(!name.starts_with('-'))
      ->group(section_);
}

void CommandLine::required_list(const std::string& name, std::vector<std::string>& values,
                                const std::string& help) {
  app_->add_option(name, values, help)
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll)
      ->type_name("PATH")
      ->required()
      ->group(section_);
}

void CommandLine::command(std::vector<std::string>& words) {
  app_->prefix_command()->callback([this, &words] {
    words = app_->remaining();
    if (!words.empty() && words[0] == "--") words.erase(words.begin());
    if (words.empty()) throw CLI::RequiredError("a program");
    if (words[0].starts_with('-')) throw CLI::ExtrasError({words[0]});
  });
}

void CommandLine::toggle(const std::string& name, bool& value, const std::string& help) {
  app_->add_flag(name, value, help)->group(section_);
}

std::optional<int> CommandLine::parse(int argc, char** argv) {
  try {
    app_->parse(argc, argv);
  } catch (const CLI::Success& help) {
    return app_->exit(help);
  } catch (const CLI::ParseError& error) {
    fmt::print(stderr, "error: {} (see --help)\n", error.what());
    return 2;
  }
  return std::nullopt;
}

bool CommandLine::given(const std::string& name) const { return app_->count(name) > 0; }

}  // namespace samples
