// The handout is docs/course/04_ring.md, and ring.h says what each function must do.

#include "ring.h"

void star_all_reduce(const Tensor& data, const ProcessGroup& world) {
  // BEGIN SOLUTION
  if (world.rank() != 0) {
    world.send(data, 0);
    world.recv(data, 0);
    return;
  }
  const Tensor theirs = sg::empty(data.shape());
  for (int rank = 1; rank < world.size(); ++rank) {
    world.recv(theirs, rank);
    data += theirs;
  }
  for (int rank = 1; rank < world.size(); ++rank) world.send(data, rank);
  // END SOLUTION
}

Tensors cut(const Tensor& data, int count) {
  // BEGIN SOLUTION
  std::vector<std::int64_t> lengths(count, data.numel() / count);
  for (std::int64_t i = 0; i < data.numel() % count; ++i) ++lengths[i];
  return data.split_with_sizes(lengths);
  // END SOLUTION
}

void pass_on(const Tensor& outgoing, const Tensor& incoming, const ProcessGroup& world) {
  // BEGIN SOLUTION
  // If every rank waited for its send before it received, no send would ever finish.
  sg::dist::Work sending = world.send_async(outgoing, (world.rank() + 1) % world.size());
  world.recv(incoming, (world.rank() + world.size() - 1) % world.size());
  sending.wait();
  // END SOLUTION
}

void ring_all_reduce(const Tensor& data, const ProcessGroup& world) {
  // BEGIN SOLUTION
  const int ranks = world.size();
  const Tensors chunks = cut(data, ranks);
  const auto chunk = [&](int offset) { return chunks[(world.rank() + ranks + offset) % ranks]; };
  // Reduce-scatter: each chunk collects every rank's values on its way round.
  for (int step = 0; step < ranks - 1; ++step) {
    const Tensor arrived = sg::empty(chunk(-step - 1).shape());
    pass_on(chunk(-step), arrived, world);
    chunk(-step - 1) += arrived;
  }
  // All-gather: each finished chunk visits every rank.
  for (int step = 0; step < ranks - 1; ++step) pass_on(chunk(1 - step), chunk(-step), world);
  // END SOLUTION
}
