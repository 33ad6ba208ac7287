#pragma once

#include <driver_types.h>

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <vector>

// Streams have no threads. Their work runs when a host thread needs it, or when the schedule says.

namespace cuda_sim {

struct Stream;
using StreamPtr = std::shared_ptr<Stream>;

/// The moment when a stream has finished its first `count` operations.
struct Point {
  StreamPtr stream;
  std::uint64_t count = 0;
};

struct Operation {
  const char* name = "";
  /// May throw a Violation, which becomes a fault.
  std::function<void()> run = nullptr;
  std::vector<Point> after = {};
  /// If set, holds the stream back until it returns true.
  std::function<bool()> gate = nullptr;
  /// Runs even after a fault, which drops other work.
  bool bookkeeping = false;
};

struct Stream {
  int device = 0;
  /// 0 for a device's default stream, or else the lowest number that its live streams left free.
  int ordinal = 0;
  /// Whether it synchronises with the default stream.
  bool blocking = true;
  bool destroyed = false;
  bool advancing = false;
  int polls = 0;
  std::uint64_t finished = 0;
  std::deque<Operation> queue;
};

cudaStream_t create_stream(int device, bool blocking);
/// Queued work still runs.
void destroy_stream(cudaStream_t handle);
/// The null handle is the current device's default stream.
StreamPtr find_stream(cudaStream_t handle);

/// The point after everything enqueued so far.
Point end_of(const StreamPtr& stream);
Point enqueue(const StreamPtr& stream, Operation operation);

bool reached(const Point& point);
/// Runs what the point depends on and nothing else. False if a gate is in the way.
bool advance(const Point& point);
/// Runs every stream as far as it can go.
void advance_all();
/// Forces nothing the first few times, as a device that is still busy would.
bool poll(const Point& point, int& polls);

/// Blocks until other threads have made `done` true, or there is a fault.
void block_until(const std::function<bool()>& done);
void synchronize(const Point& point);
void synchronize_device(int device);

}  // namespace cuda_sim
