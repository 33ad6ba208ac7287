#include "model_device.h"

#include <algorithm>

#include "grading/checks.h"

using course::expect;

Stream ModelDevice::new_stream() {
  streams_.emplace_back();
  return {static_cast<int>(streams_.size()) - 1};
}

Buffer ModelDevice::allocate() {
  buffers_.emplace_back();
  return {buffers() - 1};
}

Event ModelDevice::record(Stream stream) {
  events_.push_back(end_of(stream));
  return {static_cast<int>(events_.size()) - 1};
}

void ModelDevice::wait(Stream stream, Event event) {
  Point& end = end_of(stream);
  if (event.id < 0) return;
  const Point& awaited = events_.at(event.id);
  end.tick = std::max(end.tick, awaited.tick);
  end.finished.resize(work_.size());
  for (std::size_t i = 0; i < awaited.finished.size(); ++i)
    if (awaited.finished[i]) end.finished[i] = true;
}

void ModelDevice::upload(Stream stream, int batch, Buffer to) {
  enqueue(stream, Engine::upload, fmt::format("the upload of batch {}", batch), nullptr, &to);
  contents(to) = fmt::format("batch {}", batch);
}

void ModelDevice::compute(Stream stream, Buffer from, Buffer to) {
  expect(from.id != to.id, "compute needs two different buffers");
  enqueue(stream, Engine::kernel, "the compute on " + contents(from), &from, &to);
  contents(to) = "the result of " + contents(from);
}

void ModelDevice::download(Stream stream, Buffer from, int batch) {
  enqueue(stream, Engine::download, fmt::format("the download of batch {}", batch), &from, nullptr);
  downloaded_[batch] = contents(from);
}

void ModelDevice::gather(Stream stream, int layer, Buffer to) {
  enqueue(stream, Engine::network, fmt::format("the gather of layer {}", layer), nullptr, &to);
  contents(to) = fmt::format("layer {}", layer);
}

void ModelDevice::apply(Stream stream, Buffer weights, Buffer x) {
  enqueue(stream, Engine::kernel, "the apply of " + contents(weights), &weights, &x);
  contents(x) += " -> " + contents(weights);
}

ModelDevice::Point& ModelDevice::end_of(Stream stream) {
  expect(stream.id >= 0 && stream.id < std::ssize(streams_), "a Stream is not from new_stream");
  return streams_[stream.id];
}

ModelDevice::Memory& ModelDevice::memory(Buffer buffer) {
  expect(buffer.id >= 0 && buffer.id < buffers(), "a Buffer is not from allocate");
  return buffers_[buffer.id];
}

// Once all the uses of a buffer that conflict are ordered, every schedule gives the same values. So
// the callers can change the contents at once, in the order of the calls.
void ModelDevice::enqueue(Stream stream, Engine engine, const std::string& name, const Buffer* read,
                          const Buffer* written) {
  expect(durations_.contains(engine), name + " is no part of this problem");
  Point& end = end_of(stream);
  const int number = pieces_of_work();
  work_.push_back(name);
  end.finished.resize(work_.size());
  end.finished[number] = true;

  const auto expect_after = [&](int other, const char* use, Buffer buffer, const char* other_use) {
    if (other < 0 || end.finished[other]) return;
    throw sg::Error(fmt::format("a race: {} may {} buffer {} before {} has {} it", name, use,
                                buffer.id, work_[other], other_use));
  };
  if (read != nullptr) {
    expect_after(memory(*read).writer, "read", *read, "written");
    memory(*read).readers.push_back(number);
  }
  if (written != nullptr) {
    Memory& target = memory(*written);
    for (const int reader : target.readers) expect_after(reader, "overwrite", *written, "read");
    expect_after(target.writer, "overwrite", *written, "written");
    target.writer = number;
    target.readers.clear();
  }

  const std::vector<int>& ticks = durations_[engine];
  EngineState& state = engines_[engine];
  end.tick = std::max(end.tick, state.free_at) + ticks[state.uses++ % ticks.size()];
  state.free_at = end.tick;
  makespan_ = std::max(makespan_, end.tick);
}
