#pragma once

#include <map>
#include <string>

#include "streams.h"

/// A device with a virtual clock. It tracks which work is certain to have finished before each new
/// piece starts, and so finds a race whether or not this run's timing would show it.
class ModelDevice : public Device {
 public:
  /// Each engine does one thing at a time, in the order of the calls.
  enum class Engine : std::uint8_t { upload, kernel, download, network };

  /// How many ticks an engine's first, second and later pieces of work take. The list repeats.
  using Durations = std::map<Engine, std::vector<int>>;

  explicit ModelDevice(Durations durations) : durations_(std::move(durations)) {}

  Stream new_stream() override;
  Buffer allocate() override;
  Event record(Stream stream) override;
  void wait(Stream stream, Event event) override;
  void upload(Stream stream, int batch, Buffer to) override;
  void compute(Stream stream, Buffer from, Buffer to) override;
  void download(Stream stream, Buffer from, int batch) override;
  void gather(Stream stream, int layer, Buffer to) override;
  void apply(Stream stream, Buffer weights, Buffer x) override;

  /// Values are descriptions, such as "the result of batch 3".
  std::string& contents(Buffer buffer) { return memory(buffer).contents; }
  const std::map<int, std::string>& downloaded() const { return downloaded_; }
  int buffers() const { return static_cast<int>(buffers_.size()); }
  int pieces_of_work() const { return static_cast<int>(work_.size()); }
  /// The tick at which the last work finishes.
  int makespan() const { return makespan_; }

 private:
  /// A point in a stream: when it is reached, and the work that must have finished by then.
  struct Point {
    int tick = 0;
    std::vector<bool> finished;
  };
  struct Memory {
    std::string contents = "nothing";
    int writer = -1;
    std::vector<int> readers;  // since that write
  };
  struct EngineState {
    std::size_t uses = 0;
    int free_at = 0;
  };

  Point& end_of(Stream stream);
  Memory& memory(Buffer buffer);
  void enqueue(Stream stream, Engine engine, const std::string& name, const Buffer* read,
               const Buffer* written);

  Durations durations_;
  std::map<Engine, EngineState> engines_;
  std::vector<Point> streams_;
  std::vector<Point> events_;
  std::vector<Memory> buffers_;
  std::vector<std::string> work_;
  std::map<int, std::string> downloaded_;
  int makespan_ = 0;
};
