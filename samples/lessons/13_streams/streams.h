#pragma once

#include "grading/lesson.h"

// Given: a model of a GPU.

struct Stream {
  int id = -1;
};
struct Buffer {
  int id = -1;
};
/// A point in a stream's work. One that was never recorded counts as reached.
struct Event {
  int id = -1;
};

/// Every call only puts work at the end of a stream, and returns at once. A stream does its work in
/// order, and nothing but `wait` orders one stream against another. A call throws if its work could
/// run at the same time as other work on the same buffer, unless both only read it.
class Device {
 public:
  virtual ~Device() = default;

  virtual Stream new_stream() = 0;
  /// A buffer can hold any one thing, and is never freed.
  virtual Buffer allocate() = 0;

  /// The event is reached when all the work that is in `stream` now has finished.
  virtual Event record(Stream stream) = 0;
  /// Work that is put into `stream` from now on starts only after `event` is reached.
  virtual void wait(Stream stream, Event event) = 0;

  /// Writes that batch of the host's to `to`.
  virtual void upload(Stream stream, int batch, Buffer to) = 0;
  /// Reads a batch in `from`, and writes its result to another buffer, `to`.
  virtual void compute(Stream stream, Buffer from, Buffer to) = 0;
  /// Reads `from`, and hands it to the host as the result of that batch.
  virtual void download(Stream stream, Buffer from, int batch) = 0;

  /// Writes that layer's whole weights to `to`, as an all-gather would.
  virtual void gather(Stream stream, int layer, Buffer to) = 0;
  /// Reads a layer's `weights`, and overwrites `x` with the layer's output for `x`.
  virtual void apply(Stream stream, Buffer weights, Buffer x) = 0;
};

// Given: the library's all-gather and a layer, which both tell the checks when they are called.

/// An all-gather under way.
class [[nodiscard]] Gather {
 public:
  Gather() = default;
  Gather(sg::dist::Work work, int number) : work_(std::move(work)), number_(number) {}

  /// Returns when the weights have arrived. A second call, or one on `Gather()`, does nothing.
  void wait();

 private:
  sg::dist::Work work_;
  int number_ = -1;
};

/// Calls `world.all_gather_async(whole, shard)`. `whole` is a contiguous float32 tensor with
/// `world.size()` times the elements of `shard`, and must be left alone until `wait` returns.
Gather start_gather(const Tensor& whole, const Tensor& shard, const ProcessGroup& world);

/// A layer's output for `x`. `weights` is the `whole` of that layer's gather.
Tensor apply_layer(const Tensor& x, const Tensor& weights);

// Yours. The first three only enqueue work; the checks let the device finish it.

/// Makes what is put into `later` from now on wait for the work that is in `earlier` now.
void order_after(Device& device, Stream later, Stream earlier);

/// Uploads, computes and downloads batches 0 to `batches` - 1, each once, as fast as the device can
/// and with at most four buffers.
void process_batches(Device& device, int batches);

/// Applies layers 0 to `layers` - 1 to `x` in turn, gathering each once. It allocates at most
/// `depth` + 1 buffers, and is as fast as those allow. `depth` may be 0, or more than `layers`.
void run_layers(Device& device, Buffer x, int layers, int depth);

/// Applies all the layers to `x` in turn, and returns the last output. `shards[i]` is this rank's
/// flat part of layer i's weights; layers differ in size. Each is gathered once, in order. The
/// gathers up to that of layer i + `depth` start before the wait for layer i's, and that wait comes
/// only after layer i - 1 has computed. With depth 0, nothing overlaps.
Tensor sharded_forward(const Tensor& x, const Tensors& shards, int depth,
                       const ProcessGroup& world);
