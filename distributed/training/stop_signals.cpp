#include "shardgrad/distributed/training/stop_signals.h"

#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <map>
#include <mutex>
#include <thread>

#include "shardgrad/kernels/threads.h"

// A handler runs on the stack of whichever thread takes the signal, and oneDNN's matrix product
// moves to a stack that has no room for one. So threads that compute block these signals, and one
// idle thread takes them.
namespace shardgrad::training {
namespace {

constexpr std::array stop_signals{SIGTERM, SIGINT, SIGHUP, SIGUSR1};

std::atomic<bool> stop_received = false;
std::mutex handlers_mutex;
int handlers_users = 0;  // ranks may be threads of one process
std::map<int, struct sigaction> earlier_handlers;

/// `how` is SIG_BLOCK or SIG_UNBLOCK, and holds for the calling thread and those that it starts.
void mask_stop_signals(int how) {
  sigset_t set;
  sigemptyset(&set);
  for (const int number : stop_signals) sigaddset(&set, number);
  pthread_sigmask(how, &set, nullptr);
}

void note_stop_signal(int number) {
  stop_received = true;
  if (number == SIGINT) std::signal(SIGINT, SIG_DFL);
}

void replace_handler(int number, void (*handler)(int)) {
  sigaction(number, nullptr, &earlier_handlers[number]);
  if (earlier_handlers[number].sa_handler != SIG_IGN) std::signal(number, handler);
}

void wait_for_signals() {
  mask_stop_signals(SIG_UNBLOCK);
  while (true) pause();
}

}  // namespace

StopSignals::StopSignals() {
#pragma omp parallel num_threads(get_num_threads())
  mask_stop_signals(SIG_BLOCK);

  const std::scoped_lock lock(handlers_mutex);
  if (handlers_users++ > 0 || stop_received) return;
  const bool first = earlier_handlers.empty();
  for (const int number : stop_signals) replace_handler(number, note_stop_signal);
  replace_handler(SIGPIPE, SIG_IGN);
  if (first) std::thread(wait_for_signals).detach();
}

StopSignals::~StopSignals() {
  const std::scoped_lock lock(handlers_mutex);
  // After a stop signal the handlers stay. A launcher may send the same signal again, and that must
  // not kill a process that is ending cleanly.
  if (stop_received) return;
  mask_stop_signals(SIG_UNBLOCK);
  if (--handlers_users > 0) return;
  for (const auto& [number, handler] : earlier_handlers) sigaction(number, &handler, nullptr);
}

bool StopSignals::received() {
  // A signal that a rank raises itself goes to its own thread, which blocks it, so no handler runs.
  // Such a signal is found among the pending ones.
  sigset_t pending;
  sigpending(&pending);
  for (const int number : stop_signals) {
    struct sigaction action{};
    if (sigismember(&pending, number) == 1) sigaction(number, nullptr, &action);
    if (action.sa_handler == note_stop_signal) stop_received = true;
  }
  return stop_received;
}

}  // namespace shardgrad::training
