#include "grading/checks.h"

#include <algorithm>

#include "grading/trace.h"
#include "ring.h"

namespace {

using namespace course;
using AllReduce = void (*)(const Tensor&, const ProcessGroup&);

struct Cost {
  std::int64_t sends;
  std::int64_t floats_sent;
  std::int64_t extra_floats_held;
};

/// Checks the sum, and returns what it cost this rank.
Cost run(AllReduce all_reduce, std::int64_t length, const ProcessGroup& world) {
  Tensor expected = sg::zeros({length});
  for (int rank = 0; rank < world.size(); ++rank) expected += pattern({length}, rank);
  const Tensor data = pattern({length}, world.rank());

  const sg::dist::CommStats before = world.stats();
  const std::int64_t held = extra_bytes_held([&] { all_reduce(data, world); });
  const Cost cost{.sends = world.stats().sends - before.sends,
                  .floats_sent = (world.stats().bytes_sent - before.bytes_sent) / 4,
                  .extra_floats_held = held / 4};
  expect_close(data, expected,
               fmt::format("the sum of {} floats on {} ranks", length, world.size()));
  return cost;
}

struct Message {
  int from;
  int to;
};

/// On rank 0, the messages of all ranks. A receive has the same group as its send.
std::vector<Message> messages_of(AllReduce all_reduce, std::int64_t length,
                                 const ProcessGroup& world) {
  const std::vector<Span> spans = spans_of(world, [&] { all_reduce(sg::zeros({length}), world); });
  std::map<std::string, int> senders;
  for (const Span& span : spans)
    if (span.name == "send") senders[span.group] = span.rank;
  std::vector<Message> messages;
  for (const Span& span : spans)
    if (span.name == "recv") messages.push_back({.from = senders.at(span.group), .to = span.rank});
  return messages;
}

void check_star() {
  for (const int ranks : {1, 2, 3, 5})
    on_ranks(ranks, [&](ProcessGroup& world) {
      for (const std::int64_t length : {1, 1003}) {
        const std::int64_t sent = run(star_all_reduce, length, world).floats_sent;
        const std::int64_t due = world.rank() == 0 ? (ranks - 1) * length : length;
        expect(sent == due, fmt::format("in a star of {} ranks this one sent {} floats, and not {}",
                                        ranks, sent, due));
      }
      for (const auto& [from, to] : messages_of(star_all_reduce, 1003, world))
        expect(from == 0 || to == 0,
               fmt::format("in a star of {} ranks, rank {} sent to rank {}; every message should "
                           "come from rank 0 or go to it",
                           ranks, from, to));
    });
}

void check_cut() {
  for (const int count : {1, 2, 4, 7})
    for (const std::int64_t length : {0, 3, 9, 28}) {
      const std::string call = fmt::format("cutting {} floats into {}", length, count);
      const Tensor data = pattern({length});
      const Tensors chunks = cut(data, count);
      expect(std::ssize(chunks) == count, fmt::format("{} gives {} chunks", call, chunks.size()));
      expect(chunks.front().numel() - chunks.back().numel() <= 1,
             call + " gives lengths that differ by more than 1");
      expect(std::is_sorted(chunks.begin(), chunks.end(),
                            [](const Tensor& a, const Tensor& b) { return a.numel() > b.numel(); }),
             call + " should put the longer chunks first");
      expect_close(sg::cat(chunks), data, "the joined result of " + call);
      data += 1;
      expect(sg::allclose(sg::cat(chunks), data), call + " gives copies, and not views");
    }
}

void check_pass_on() {
  for (const int ranks : {2, 3, 4})
    on_ranks(ranks, [&](ProcessGroup& world) {
      const int before = (world.rank() + ranks - 1) % ranks;
      for (int round = 0; round < 3; ++round) {
        const Tensor outgoing = pattern({50}, world.rank() + round);
        const Tensor incoming = sg::ones({50});
        const std::int64_t sent_before = world.stats().bytes_sent;
        pass_on(outgoing, incoming, world);
        expect(world.stats().bytes_sent - sent_before == 200,
               "when pass_on returns, it should have sent `outgoing` once, and finished that");
        expect_close(incoming, pattern({50}, before + round), "what came from the rank before");
      }
    });
}

void check_ring() {
  for (const int ranks : {1, 2, 3, 5, 8})
    on_ranks(ranks, [&](ProcessGroup& world) {
      for (const std::int64_t length : {3, 9, 12000, 12007}) {
        const Cost cost = run(ring_all_reduce, length, world);
        const std::int64_t steps = 2 * (ranks - 1);
        const std::int64_t longest = (length + ranks - 1) / ranks;
        expect(
            cost.sends <= steps && cost.floats_sent <= steps * longest,
            fmt::format("for {} floats on {} ranks, this one sent {} in {} messages; a ring sends "
                        "at most {} in {}",
                        length, ranks, cost.floats_sent, cost.sends, steps * longest, steps));
        // The allocator rounds each tensor's size up a little.
        expect(
            cost.extra_floats_held <= 2 * longest + 256,
            fmt::format("for {} floats on {} ranks, this one held {} more; two chunks are enough",
                        length, ranks, cost.extra_floats_held));
        for (const auto& [from, to] : messages_of(ring_all_reduce, length, world))
          expect(to == (from + 1) % ranks,
                 fmt::format("for {} floats on {} ranks, rank {} sent to rank {}; in a ring it "
                             "sends only to rank {}",
                             length, ranks, from, to, (from + 1) % ranks));
      }
    });
}

void measure() {
  constexpr std::int64_t length = 1 << 10;
  constexpr double latency_seconds = 10e-6;
  constexpr double bytes_per_second = 10e9;
  fmt::print("What the busiest rank sends, as a multiple of the data, and in how many messages.\n");
  fmt::print("The last column follows from those, with a latency of 10 us and 10 GB/s.\n");
  fmt::print("ranks          star          ring   the ring's latency dominates below\n");
  for (const int ranks : {2, 4, 8, 16})
    on_ranks(ranks, [&](ProcessGroup& world) {
      const Cost star = run(star_all_reduce, length, world);
      const Cost ring = run(ring_all_reduce, length, world);
      if (world.rank() != 0) return;
      const double multiple = 1.0 * ring.floats_sent / length;
      const double even_at_bytes = ring.sends * latency_seconds * bytes_per_second / multiple;
      fmt::print("{:5}{:8.2f} in {:2}{:8.2f} in {:2}{:34.1f} MB\n", ranks,
                 1.0 * star.floats_sent / length, star.sends, multiple, ring.sends,
                 even_at_bytes / 1e6);
    });
}

}  // namespace

int main(int argc, char** argv) {
  return run_lesson(
      argc, argv,
      {{"star", check_star}, {"cut", check_cut}, {"pass_on", check_pass_on}, {"ring", check_ring}},
      measure);
}
