#pragma once

#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <future>
#include <mutex>
#include <thread>

namespace shardgrad::detail {

/// A point in a stream's work. One that was never recorded counts as reached.
class Event {
 public:
  Event() = default;
  explicit Event(std::shared_future<void> reached) : reached_(std::move(reached)) {}

  bool reached() const;
  /// Blocks until the point is reached, and rethrows the stream's error if it failed on the way.
  void wait() const;

 private:
  std::shared_future<void> reached_;
};

/// Work that runs in order, beside the thread that submits it. A rank computes on its own thread
/// and communicates on a stream. After a task throws, later ones are dropped and report its error.
class Stream {
 public:
  Stream();
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  /// Finishes what was submitted.
  ~Stream();

  /// The event is reached when `task` has run and has let go of what it captured.
  Event submit(std::function<void()> task);

 private:
  struct Item {
    std::function<void()> task;
    std::promise<void> done;
  };
  void serve();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Item> queue_;
  bool closing_ = false;
  std::thread worker_;
};

}  // namespace shardgrad::detail
