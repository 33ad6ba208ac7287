// All-reduce from send and receive: first through one rank, then round a ring.

#include "lesson.h"

// Exercise: everyone sends to rank 0, which sums and sends back.
void star_all_reduce(const Tensor& data, const ProcessGroup& world) {
  if (world.rank() != 0) {
    world.send(data, 0);
    world.recv(data, 0);
    return;
  }
  const Tensor theirs = sg::zeros_like(data);
  for (int rank = 1; rank < world.size(); ++rank) {
    world.recv(theirs, rank);
    data += theirs;
  }
  for (int rank = 1; rank < world.size(); ++rank) world.send(data, rank);
}

// Exercise: send to the next rank and receive from the one before. If everyone sent first and
// waited, nobody would ever receive.
Tensor pass_on(const Tensor& chunk, const ProcessGroup& world) {
  sg::dist::Work sending = world.send_async(chunk, (world.rank() + 1) % world.size());
  Tensor arrived = sg::zeros_like(chunk);
  world.recv(arrived, (world.rank() + world.size() - 1) % world.size());
  sending.wait();
  return arrived;
}

// Exercise: cut the data into one chunk for each rank, and go round twice.
void ring_all_reduce(const Tensor& data, const ProcessGroup& world) {
  const int ranks = world.size();
  const Tensors chunks = data.chunk(ranks);
  const auto chunk = [&](int steps) { return chunks[(world.rank() + ranks + steps) % ranks]; };
  // Reduce-scatter: each chunk collects every rank's values on its way.
  for (int step = 0; step < ranks - 1; ++step) chunk(-step - 1) += pass_on(chunk(-step), world);
  // All-gather: each finished chunk visits everyone.
  for (int step = 0; step < ranks - 1; ++step) chunk(-step).copy_(pass_on(chunk(1 - step), world));
}

/// The most that any rank sent, as a multiple of the data.
double measure(const char* name,
               const std::function<void(const Tensor&, const ProcessGroup&)>& all_reduce,
               const ProcessGroup& world) {
  const Tensor data = make_batch(world.size()).flatten() * (world.rank() + 1);
  const Tensor expected = data.clone();
  world.all_reduce(expected);

  const std::int64_t before = world.stats().bytes_sent;
  all_reduce(data, world);
  const Tensor sent = sg::tensor(world.stats().bytes_sent - before) / (4 * data.numel());
  expect_close(data, expected, std::string("the sum by ") + name);
  world.all_reduce(sent, sg::dist::ReduceOp::max);
  if (world.rank() == 0)
    fmt::print("{} ranks, {}: the busiest sends {:.2f} times the data\n", world.size(), name,
               sent.item());
  return sent.item();
}

int main() {
  return grade(8, [](ProcessGroup& world) {
    for (const int ranks : {2, 4, 8}) {
      const ProcessGroup group = world.split(world.rank() < ranks ? 0 : 1);
      if (world.rank() >= ranks) continue;
      measure("a star", star_all_reduce, group);
      expect(measure("a ring", ring_all_reduce, group) == 2.0 * (ranks - 1) / ranks,
             "a ring sends 2(N-1)/N of the data");
    }
  });
}
