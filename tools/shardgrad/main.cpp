#include <fmt/core.h>

#include <array>
#include <exception>
#include <string_view>

#include "commands.h"

namespace {

struct Command {
  std::string_view name;
  int (*function)(int, char**);
  std::string_view summary;
};

constexpr std::array commands{
    Command{"run", tools::run_command, "start a program on several ranks, with torchrun's flags"},
    Command{"plan", tools::plan_command, "estimate each strategy's memory, traffic and step time"},
    Command{"report", tools::report_command, "draw traces as one HTML page"},
    Command{"checkpoint", tools::checkpoint_command,
            "list and verify checkpoints, or extract the weights of one"},
    Command{"info", tools::info_command,
            "show the version, devices and back ends, and test a job's connections"},
};

}  // namespace

int main(int argc, char** argv) {
  const std::string_view name = argc > 1 ? argv[1] : "";
  for (const Command& command : commands) {
    try {
      if (command.name == name) return command.function(argc - 1, argv + 1);
    } catch (const std::exception& error) {
      fmt::print(stderr, "error: {}\n", error.what());
      return 1;
    }
  }
  const bool asked = name == "--help" || name == "-h" || name == "help";
  std::FILE* out = asked ? stdout : stderr;
  if (!asked && !name.empty()) fmt::print(out, "error: there is no command '{}'\n", name);
  fmt::print(out, "usage: shardgrad COMMAND [--help]\n");
  for (const Command& command : commands)
    fmt::print(out, "  {:12}{}\n", command.name, command.summary);
  return asked ? 0 : 2;
}
