#include "shardgrad/distributed/training/command_line.h"

#include <CLI/CLI.hpp>
#include <charconv>

#include "shardgrad/core/check.h"

// CLI11 is slow to compile, so this is the only file that includes it.
namespace shardgrad::training {

struct CommandLine::Parser : CLI::App {
  using CLI::App::App;
};

namespace {

/// CLI11's own conversion takes "010" for 8, and lets NaN through a range.
template <class T>
CLI::Option* add_number(CLI::App& app, const std::string& name, T& value, const std::string& help,
                        T least, T most) {
  const auto store = [=, &value](const CLI::results_t& words) {
    const std::string& text = words.back();
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (error == std::errc() && *end == '\0' && value >= least && value <= most) return true;
    const char* kind = std::is_integral_v<T> ? "a whole number" : "a number";
    throw CLI::ValidationError(
        name, fmt::format("expected {} from {} to {}, got '{}'", kind, least, most, text));
  };
  CLI::Option* option = app.add_option(name, CLI::callback_t(store), help)
                            ->type_name(std::is_integral_v<T> ? "N" : "X");
  return value < least ? option : option->default_str(fmt::format("{}", value));
}

}  // namespace

CommandLine::CommandLine(const std::string& description, const std::string& examples)
    : parser_(std::make_unique<Parser>(description)) {
  if (!examples.empty()) parser_->footer("Examples:\n" + examples);
  parser_->option_defaults()->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
}

CommandLine::~CommandLine() = default;

void CommandLine::integer(const std::string& name, std::int64_t& value, const std::string& help,
                          std::int64_t least, std::int64_t most) {
  add_number(*parser_, name, value, help, least, most)
      ->required(!name.starts_with('-'))
      ->group(section_);
}

void CommandLine::real(const std::string& name, double& value, const std::string& help,
                       double least, double most) {
  add_number(*parser_, name, value, help, least, most)
      ->required(!name.starts_with('-'))
      ->group(section_);
}

void CommandLine::text(const std::string& name, std::string& value, const std::string& help,
                       const std::string& kind) {
  parser_->add_option(name, value, help)
      ->check([](const std::string& given) { return given.empty() ? "it cannot be empty" : ""; })
      ->type_name(kind)
      ->required(!name.starts_with('-'))
      ->group(section_);
}

void CommandLine::choice(const std::string& name, std::string& value, const std::string& help,
                         const std::vector<std::string>& allowed) {
  parser_->add_option(name, value, help)
      ->check(CLI::IsMember(allowed))
      ->type_name("")
      ->default_str(value)
      ->required(!name.starts_with('-'))
      ->group(section_);
}

void CommandLine::toggle(const std::string& name, bool& value, const std::string& help) {
  parser_->add_flag(name, value, help)->group(section_);
}

void CommandLine::list(const std::string& name, std::vector<std::string>& values,
                       const std::string& help, const std::string& kind) {
  parser_->add_option(name, values, help)
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll)
      ->type_name(kind)
      ->required(!name.starts_with('-'))
      ->group(section_);
}

void CommandLine::command(std::vector<std::string>& words) {
  parser_->prefix_command()->callback([this, &words] {
    words = parser_->remaining();
    if (!words.empty() && words[0] == "--") words.erase(words.begin());
    if (words.empty()) throw CLI::RequiredError("a program");
    if (words[0].starts_with('-')) throw CLI::ExtrasError({words[0]});
  });
}

void CommandLine::require(const std::string& name) { parser_->get_option(name)->required(); }

std::optional<int> CommandLine::parse(int argc, const char* const* argv) {
  try {
    parser_->parse(argc, argv);
  } catch (const CLI::Success& help) {
    return parser_->exit(help);
  } catch (const CLI::ParseError& error) {
    fmt::print(stderr, "error: {} (see --help)\n", error.what());
    return 2;
  }
  for (const CLI::Option* option : parser_->get_options()) {
    const bool shared = option->get_group() == "Layout" || option->get_group() == "Checkpoints";
    if (layout_ == nullptr || shared || option->empty() || option->get_type_name() != "N") continue;
    layout_->sizes += fmt::format("{}{} {}", layout_->sizes.empty() ? "" : " ", option->get_name(),
                                  option->results().back());
  }
  return std::nullopt;
}

bool CommandLine::given(const std::string& name) const { return parser_->count(name) > 0; }

}  // namespace shardgrad::training
