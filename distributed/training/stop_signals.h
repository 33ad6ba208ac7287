#pragma once

namespace shardgrad::training {

/// While one exists, SIGTERM, SIGINT, SIGHUP and SIGUSR1 only ask the run to stop, so that it can
/// save first, and a closed pipe ends nothing. A second Ctrl-C ends the process at once. A signal
/// that was ignored, as under nohup, stays ignored. Make one on every rank. Its thread blocks these
/// signals meanwhile, and a process that it starts inherits that.
class StopSignals {
 public:
  StopSignals();
  StopSignals(const StopSignals&) = delete;
  StopSignals& operator=(const StopSignals&) = delete;
  ~StopSignals();

  /// A signal may reach only some processes, so the ranks must agree on this before they stop.
  static bool received();
};

}  // namespace shardgrad::training
