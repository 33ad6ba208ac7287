#include "shardgrad/core/stream.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>

#include "shardgrad/core/rank.h"

namespace shardgrad::detail {
namespace {

/// Asks Linux for short time slices. When the calling thread wakes, it then interrupts a busy core
/// at once, instead of waiting for another thread's slice to end. Linux before 6.12 ignores this.
void prefer_short_time_slices() {
  struct {  // the kernel's sched_attr, which glibc declares only from 2.41
    std::uint32_t size, policy;
    std::uint64_t flags;
    std::uint32_t nice, priority;
    std::uint64_t slice_ns, deadline, period;
  } attributes{};
  if (syscall(SYS_sched_getattr, 0, &attributes, sizeof attributes, 0) != 0) return;
  attributes.slice_ns = 100'000;  // the shortest allowed
  syscall(SYS_sched_setattr, 0, &attributes, 0);
}

/// Blocks the signals that stop a run. Their handler would run on this thread's stack, which has no
/// room for a handler while the thread is inside oneDNN.
void leave_stop_signals_to_other_threads() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int number : {SIGTERM, SIGINT, SIGHUP, SIGUSR1}) sigaddset(&signals, number);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

}  // namespace

bool Event::reached() const {
  return !reached_.valid() ||
         reached_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

void Event::wait() const {
  if (reached_.valid()) reached_.get();
}

Stream::Stream()
    : worker_([this, owner = this_rank()] {
        this_rank() = owner;
        prefer_short_time_slices();
        leave_stop_signals_to_other_threads();
        serve();
      }) {}

Stream::~Stream() {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  changed_.notify_one();
  worker_.join();
}

Event Stream::submit(std::function<void()> task) {
  Item item{std::move(task), {}};
  Event event(item.done.get_future().share());
  {
    const std::scoped_lock lock(mutex_);
    queue_.push_back(std::move(item));
  }
  changed_.notify_one();
  return event;
}

void Stream::serve() {
  std::exception_ptr failure;
  while (true) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return closing_ || !queue_.empty(); });
    if (queue_.empty()) return;
    Item item = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();

    try {
      if (!failure) item.task();
    } catch (...) {
      failure = std::current_exception();
    }
    // Destroy the task first, so that the arrays it captured are released before a waiter wakes.
    item.task = nullptr;
    failure ? item.done.set_exception(failure) : item.done.set_value();
  }
}

}  // namespace shardgrad::detail
