#pragma once

#include <string>

#include "training/command_line.h"

namespace samples {

struct SavingFlags {
  std::string save;
  std::string resume;
  std::int64_t every = 0;
  std::int64_t stop_after = 0;
  std::int64_t keep = 2;
  bool compress = false;

  void add_to(CommandLine& flags);
  void check() const;
};

/// From now on SIGTERM and Ctrl-C only ask the run to stop. A second Ctrl-C ends it at once.
void catch_stop_signals();
bool stop_requested();

/// Creates the folder, so that a bad path fails before training and not after.
void prepare_folder(const std::string& folder);

}  // namespace samples
