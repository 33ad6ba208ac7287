#include "training/saving.h"

#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstring>
#include <filesystem>

#include "training/require.h"

namespace samples {
namespace {

std::atomic<bool> stopping = false;

void request_stop(int signal) {
  stopping = true;
  if (signal == SIGINT) std::signal(SIGINT, SIG_DFL);
}

}  // namespace

void SavingFlags::add_to(CommandLine& flags) {
  flags.section("Checkpoints");
  flags.text("--save", save, "Save into this folder at the end, and on SIGTERM or Ctrl-C");
  flags.integer("--save-every", every, "And after every so many steps");
  flags.integer("--keep", keep, "Checkpoints of this run to keep; 0 for all", 0);
  flags.toggle("--compress", compress, "Store them losslessly with zstd");
  flags.text("--resume", resume,
             "Continue from the newest whole checkpoint in this folder, if any");
  flags.integer("--stop-after", stop_after,
                "Save and stop after this step; the schedule is unchanged");
}

void SavingFlags::check() const {
  require(!save.empty() || (every == 0 && !compress), "{} needs --save",
          compress ? "--compress" : "--save-every");
}

void catch_stop_signals() {
  std::signal(SIGTERM, request_stop);
  std::signal(SIGINT, request_stop);
}

bool stop_requested() { return stopping; }

void prepare_folder(const std::string& folder) {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  require(!error, "cannot create {}: {}", folder, error.message());
  const bool writable = access(folder.c_str(), W_OK | X_OK) == 0;
  require(writable, "cannot write to {}: {}", folder, std::strerror(errno));
}

}  // namespace samples
