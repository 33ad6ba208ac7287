#pragma once

#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <future>
#include <mutex>
#include <thread>

// A stream on the CPU, modelled on CUDA's: a queue of tasks, and one worker thread that runs them
// in order. Submitting a task returns an event at once, and the caller waits for the event only
// when it needs the result. That is how communication overlaps with computing.
namespace shardgrad::detail {

/// Marks the end of one task in a stream. A default-constructed event counts as reached.
class Event {
 public:
  Event() = default;
  explicit Event(std::shared_future<void> reached) : reached_(std::move(reached)) {}

  bool reached() const;
  /// Blocks until the task has ended. Rethrows the error if this task or an earlier one threw.
  void wait() const;

 private:
  std::shared_future<void> reached_;
};

/// Runs tasks in order on a worker thread, while the thread that submits them goes on. A rank
/// computes on its own thread and communicates on a stream. After a task throws, later tasks are
/// skipped, and their events report the same error.
class Stream {
 public:
  Stream();
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  /// Waits for every submitted task.
  ~Stream();

  /// Queues `task` and returns at once. The event is reached when the task has run and the values
  /// that it captured have been destroyed.
  Event submit(std::function<void()> task);

 private:
  struct Item {
    std::function<void()> task;
    std::promise<void> done;
  };
  /// The worker thread's loop.
  void serve();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Item> queue_;
  bool closing_ = false;
  std::thread worker_;
};

}  // namespace shardgrad::detail
