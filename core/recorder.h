#pragma once

#include <atomic>
#include <chrono>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "shardgrad/core/allocator.h"
#include "shardgrad/core/cuda/gpu.h"
#include "shardgrad/core/trace.h"

namespace shardgrad::detail {

/// A time on the host's clock and, for work on a GPU, the matching point in the card's stream.
struct Moment {
  static Moment now() { return {std::chrono::steady_clock::now()}; }

  std::chrono::steady_clock::time_point host;
  std::shared_ptr<const GpuMark> mark;
};

struct Span {
  struct Communication {
    std::string label;
    std::string group;  // with `number`, the same on all ranks that take part
    std::int64_t number;
    std::int64_t bytes_sent;
    double waited_seconds;  // for the last rank to arrive
  };

  std::string name;
  const char* category;
  int lane;
  Moment begin;
  Moment end;
  std::optional<MemoryStats> memory;  // at its end
  std::optional<Communication> communication;
};

/// One rank's spans. Any of its threads may add one.
class Recorder : public std::enable_shared_from_this<Recorder> {
 public:
  /// Lanes from this one on are for communication, one for each channel.
  static constexpr int first_communication_lane = 1000;

  Recorder(Device device, std::int64_t capacity)
      : device_(device), allocator_(Allocator::current(device)), room_(capacity) {}

  bool full() const { return room_ <= 0; }
  /// The present moment. On a GPU it is marked in `stream`, by default the stream that computes.
  Moment now(CUstream_st* stream = nullptr) const;
  MemoryStats memory() const { return allocator_->stats(); }
  void add(Span span);
  /// Stops recording, and returns the spans.
  std::deque<Span> take();

 private:
  Device device_;
  std::shared_ptr<Allocator> allocator_;
  std::atomic<std::int64_t> room_;
  std::mutex mutex_;
  std::deque<Span> spans_;
};

}  // namespace shardgrad::detail
