#include <shardgrad/shardgrad.h>

#include "commands.h"
#include "training/require.h"

namespace tools {
namespace {

/// Prints one line about a checkpoint, and returns whether it is whole.
bool verify_and_show(const std::filesystem::path& path) {
  try {
    const sg::dist::Checkpoint checkpoint(path);
    checkpoint.verify();
    std::string parts;
    for (const std::string& part : checkpoint.parts()) parts += ' ' + part;
    std::error_code no_best;
    fmt::print("{}: ok{}, step {}, {} rank{}, {:.1f} MB, parts:{}\n", path.string(),
               equivalent(path, path.parent_path() / "best", no_best) ? ", the best" : "",
               checkpoint.step(), checkpoint.ranks(), checkpoint.ranks() == 1 ? "" : "s",
               static_cast<double>(checkpoint.bytes()) / 1e6, parts);
    return true;
  } catch (const sg::Error& damage) {
    fmt::print("{}: unusable: {}\n", path.string(), damage.what());
    return false;
  }
}

}  // namespace

int checkpoint_command(int argc, char** argv) {
  std::string folder;
  std::string file;
  std::string part = "model";
  sg::training::CommandLine flags(
      "shardgrad checkpoint DIR [OPTIONS]\nLists and verifies checkpoints, newest first, or "
      "extracts the weights of the newest whole one.",
      "  shardgrad checkpoint run\n  shardgrad checkpoint run/best --extract model.safetensors\n");
  flags.text("DIR", folder, "A folder of checkpoints, or one of them");
  flags.text("--extract,-o", file, "Write the weights to this safetensors file");
  flags.text("--part", part, "What to extract, by its name in the run; by default model", "NAME");
  if (const auto status = flags.parse(argc, argv)) return *status;

  const std::vector<std::filesystem::path> paths = sg::dist::Checkpoint::list(folder);
  samples::require(!paths.empty(), "there is no checkpoint in {}", folder);
  if (file.empty()) {
    const auto unusable = std::ssize(paths) - std::ranges::count_if(paths, verify_and_show);
    std::fflush(stdout);
    samples::require(unusable == 0, "{} of {} checkpoints cannot be used", unusable, paths.size());
    return 0;
  }
  samples::require(!exists(std::filesystem::path(file).replace_filename("manifest.json")) ||
                       !std::filesystem::exists(file),
                   "{} lies in a checkpoint, and would be overwritten", file);
  const auto whole = std::ranges::find_if(paths, verify_and_show);
  samples::require(whole != paths.end(), "there is no whole checkpoint in {}", folder);
  sg::dist::Checkpoint(*whole).extract(part, file);
  fmt::print("wrote its {} to {}\n", part, file);
  return 0;
}

}  // namespace tools
