#include "grading/checks.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "ring_attention.h"

namespace {

using namespace course;

constexpr float minus_infinity = -std::numeric_limits<float>::infinity();
constexpr std::int64_t features = 24;
constexpr std::int64_t value_features = 4;

/// A message travels between copies of the student's tensors, and is delivered only in `wait`. So a
/// missing wait goes wrong every time, and not only when the timing is unlucky.
struct Message {
  bool is_send;
  Tensor tensor;  // undefined once it has been waited for
  Tensor copy;
  sg::dist::Work work;
};

/// What this rank has done in the call that is being checked.
struct Watch {
  std::vector<Message> messages;
  std::int64_t peak_bytes = 0;
  /// For each call of attend, its first key's position and whether messages were under way.
  std::vector<std::pair<std::int64_t, bool>> blocks;

  bool is_under_way(bool is_send) const {
    return std::ranges::any_of(messages, [=](const Message& message) {
      return message.is_send == is_send && message.tensor.defined();
    });
  }
};
thread_local Watch watch;

/// Runs `given` without counting its temporaries in the student's peak memory.
template <class Function>
auto uncounted(const Function& given) {
  watch.peak_bytes = std::max(watch.peak_bytes, sg::memory_stats().peak_bytes);
  auto result = given();
  sg::reset_peak_memory_stats();
  return result;
}

/// A copy in memory that the library does not count.
Tensor hidden_copy(const Tensor& tensor) {
  const auto values = std::make_shared<std::vector<float>>(tensor.to_vector<float>());
  return sg::from_blob(values->data(), tensor.shape(), {.deleter = [values](void* /*data*/) {}});
}

Transfer start(bool is_send, const Tensor& tensor, int peer, const ProcessGroup& world) {
  expect(tensor.is_contiguous() && tensor.dtype() == sg::float32,
         "a tensor to send or receive must be contiguous, and float32");
  expect(peer == (world.rank() + (is_send ? 1 : world.size() - 1)) % world.size(),
         "in a ring, a rank sends only to the next one and receives only from the one before");
  const Tensor copy = hidden_copy(tensor);
  if (!is_send) tensor.fill_(std::numeric_limits<float>::quiet_NaN());
  watch.messages.push_back({is_send, tensor, copy,
                            is_send ? world.send_async(copy, peer) : world.recv_async(copy, peer)});
  return Transfer(static_cast<int>(watch.messages.size()) - 1);
}

Tensor as_tensor(Positions positions) {
  return sg::from_blob(positions.data(), {std::ssize(positions)}).clone();
}

Tensor visible_in(const Block& block) {
  const Tensor distance =
      as_tensor(block.query_positions).unsqueeze(1) - as_tensor(block.key_positions);
  return block.causal ? distance >= 0 : sg::ones_like(distance) == 1;
}

Partial plain_attention(const Block& block) {
  const Tensor visible = visible_in(block);
  // A finite score for hidden keys keeps NaN out of the gradients.
  const Tensor scores =
      sg::where(visible, sg::linear(block.q, block.k) / std::sqrt(block.q.size(1)), -1e30);
  const Tensor sees_any = sg::any(visible, 1, true);
  return {.out = sg::where(sees_any, sg::matmul(sg::softmax(scores, 1), block.v), 0),
          .lse = sg::where(sees_any, sg::logsumexp(scores, 1, true), minus_infinity)};
}

/// The gradients of `loss`, a function of the block's attention.
Gradients gradients_of(Block block, const std::function<Tensor(const Partial&)>& loss) {
  for (Tensor* x : {&block.q, &block.k, &block.v}) *x = x->clone().requires_grad_();
  loss(plain_attention(block)).backward();
  return {.q = block.q.grad(), .k = block.k.grad(), .v = block.v.grad()};
}

void note_block(const Block& block) {
  expect(block.q.size(0) == std::ssize(block.query_positions) &&
             block.k.size(0) == std::ssize(block.key_positions) && !block.key_positions.empty(),
         fmt::format("a block has {} queries and {} keys, but {} and {} positions", block.q.size(0),
                     block.k.size(0), block.query_positions.size(), block.key_positions.size()));
  expect(!sg::any(sg::isnan(block.k)).item<bool>() && !sg::any(sg::isnan(block.v)).item<bool>(),
         "a block's keys or values were still being received: wait before you use them");
  watch.blocks.emplace_back(block.key_positions[0],
                            watch.is_under_way(true) && watch.is_under_way(false));
}

/// A whole sequence, as one block.
Block sequence(std::int64_t length, bool causal) {
  const Positions all = sg::arange(length).to_vector<std::int64_t>();
  return {.q = pattern({length, features}, 1) * 3,
          .k = pattern({length, features}, 2),
          .v = pattern({length, value_features}, 3),
          .query_positions = all,
          .key_positions = all,
          .causal = causal};
}

Tensor rows(const Tensor& whole, const Positions& positions) {
  return sg::index_select(whole, 0, as_tensor(positions));
}

Layout consecutive(std::int64_t length, int ranks) {
  Layout layout(ranks);
  for (std::int64_t i = 0; i < length; ++i) layout[i * ranks / length].push_back(i);
  return layout;
}

/// Rank r gets r + 1 positions in turn, so that the pieces interleave and differ much in length.
Layout interleaved(std::int64_t length, int ranks) {
  Layout layout(ranks);
  std::int64_t position = 0;
  for (int rank = 0; position < length; rank = (rank + 1) % ranks)
    for (int i = 0; i <= rank && position < length; ++i) layout[rank].push_back(position++);
  return layout;
}

/// What a call cost this rank, in pieces: the keys and values of the rank that has the most.
struct Cost {
  double sent;
  double held;
};

/// A sequence that is split among ranks, and the right results for it.
class Test {
 public:
  Test(Layout layout, bool causal) : layout_(std::move(layout)) {
    std::int64_t length = 0;
    for (const Positions& positions : layout_) {
      length += std::ssize(positions);
      piece_bytes_ = std::max(piece_bytes_, 4.0 * positions.size() * (features + value_features));
    }
    whole_ = sequence(length, causal);
    result_ = plain_attention(whole_);
    grad_ = pattern(result_.out.shape(), 4);
    grads_ = gradients_of(whole_, [&](const Partial& all) { return sg::sum(all.out * grad_); });
    name_ = fmt::format("{} positions on {} ranks ({})", length, layout_.size(),
                        causal ? "causal" : "not causal");
  }

  const Layout& layout() const { return layout_; }
  const std::string& name() const { return name_; }

  Cost forward(const ProcessGroup& world) const {
    const Positions& own = layout_[world.rank()];
    Partial yours;
    const Cost cost = run(world, [&](const Shard& shard) {
      yours = ring_forward(shard, layout_, whole_.causal, world);
    });
    expect_close(yours.out, rows(result_.out, own), "out for " + name_);
    expect_close(yours.lse, rows(result_.lse, own), "lse for " + name_);
    return cost;
  }

  Cost backward(const ProcessGroup& world) const {
    const Positions& own = layout_[world.rank()];
    const Partial saved{.out = rows(result_.out, own), .lse = rows(result_.lse, own)};
    const Tensor grad = rows(grad_, own);
    const Tensor original = sg::cat({saved.out, saved.lse, grad}, 1);
    Gradients yours;
    const Cost cost = run(world, [&](const Shard& shard) {
      yours = ring_backward(shard, saved, grad, layout_, whole_.causal, world);
    });
    expect_close(sg::cat({saved.out, saved.lse, grad}, 1), original,
                 "`saved` or `grad`, which you must leave unchanged,", 0);
    expect_close(yours.q, rows(grads_.q, own), "the gradient of q for " + name_, 1e-3);
    expect_close(yours.k, rows(grads_.k, own), "the gradient of k for " + name_, 1e-3);
    expect_close(yours.v, rows(grads_.v, own), "the gradient of v for " + name_, 1e-3);
    return cost;
  }

 private:
  Cost run(const ProcessGroup& world, const std::function<void(const Shard&)>& call) const {
    const Positions& own = layout_[world.rank()];
    const Shard shard{.q = rows(whole_.q, own), .k = rows(whole_.k, own), .v = rows(whole_.v, own)};
    const Tensor original = sg::cat({shard.q, shard.k, shard.v}, 1);
    watch = {};
    const std::int64_t sent = world.stats().bytes_sent;
    const std::int64_t held = sg::memory_stats().live_bytes;
    sg::reset_peak_memory_stats();
    call(shard);
    const std::int64_t peak = std::max(watch.peak_bytes, sg::memory_stats().peak_bytes);
    expect(!watch.is_under_way(true) && !watch.is_under_way(false),
           "a send or a receive was never waited for");
    expect_close(sg::cat({shard.q, shard.k, shard.v}, 1), original,
                 "this rank's q, k or v, which you must leave unchanged,", 0);
    return {.sent = (world.stats().bytes_sent - sent) / piece_bytes_,
            .held = (peak - held) / piece_bytes_};
  }

  Layout layout_;
  Block whole_;
  Partial result_;
  Tensor grad_;
  Gradients grads_;
  double piece_bytes_ = 0;
  std::string name_;
};

void for_each_test(const std::function<void(const Test&, const ProcessGroup&)>& body) {
  for (const int ranks : {1, 2, 3, 5}) {
    std::vector<Test> tests;
    for (const bool causal : {false, true})
      for (const Layout& layout :
           {consecutive(30, ranks), consecutive(37, ranks), interleaved(41, ranks)})
        tests.emplace_back(layout, causal);
    on_ranks(ranks, [&](ProcessGroup& world) {
      for (const Test& test : tests) body(test, world);
    });
  }
}

void expect_sent(const Cost& cost, int pieces, const Test& test) {
  expect(cost.sent <= pieces,
         fmt::format("for {}, this rank sent {:.2f} pieces, and the limit is {}", test.name(),
                     cost.sent, pieces));
}

/// There are so many ranks that keeping every piece is above the limit.
void expect_little_memory(Cost (Test::*call)(const ProcessGroup&) const, int pieces) {
  const Test test(consecutive(192, 12), false);
  on_ranks(12, [&](ProcessGroup& world) {
    const double held = (test.*call)(world).held;
    expect(held <= pieces, fmt::format("for {}, this rank held {:.1f} pieces, and the limit is {}",
                                       test.name(), held, pieces));
  });
}

void check_merge() {
  for (const bool causal : {false, true})
    for (const double offset : {0, 300, -300}) {
      const Block whole = sequence(9, causal);
      const auto over = [&](const Positions& keys) {
        const Partial part = plain_attention({whole.q, rows(whole.k, keys), rows(whole.v, keys),
                                              whole.query_positions, keys, causal});
        return Partial{.out = part.out, .lse = part.lse + offset};
      };
      // Under the mask, queries 0 and 1 see no key of either part, and queries 2 to 4 none of
      // `late`.
      const Partial early = over({2, 3, 4, 7});
      const Partial late = over({5, 8});
      const Partial expected = over({2, 3, 4, 5, 7, 8});
      const std::string test =
          fmt::format("lse near {}{}", offset, causal ? ", and -infinity in some rows," : "");
      const auto inputs = [&] { return sg::cat({early.out, early.lse, late.out, late.lse}, 1); };
      const Tensor original = inputs();
      for (const Partial& merged : {merge(early, late), merge(late, early)}) {
        expect_close(inputs(), original, "an argument, which you must leave unchanged,", 0);
        expect_close(merged.out, expected.out, "the merged out for " + test, 1e-3);
        expect_close(merged.lse, expected.lse, "the merged lse for " + test, 1e-5);
      }
    }
  const Partial faint{.out = pattern({2, 3}, 1), .lse = sg::full({2, 1}, -200.0)};
  const Partial strong{.out = pattern({2, 3}, 2), .lse = sg::full({2, 1}, 200.0)};
  for (const Partial& merged : {merge(faint, strong), merge(strong, faint)}) {
    expect_close(merged.out, strong.out, "the merged out for lse of -200 and 200");
    expect_close(merged.lse, strong.lse, "the merged lse for lse of -200 and 200");
  }
}

void check_zigzag() {
  for (const int ranks : {1, 2, 3, 5})
    for (const std::int64_t length : {10, 11, 60, 64, 119}) {
      const std::string call = fmt::format("zigzag({}, {})", length, ranks);
      const Layout layout = zigzag(length, ranks);
      expect(std::ssize(layout) == ranks, call + " should have a list for each rank");
      std::map<std::int64_t, int> owners;
      for (int rank = 0; rank < ranks; ++rank) {
        expect(std::ranges::is_sorted(layout[rank]), call + " has positions out of order");
        for (const std::int64_t position : layout[rank]) {
          expect(position >= 0 && position < length && owners.emplace(position, rank).second,
                 fmt::format("{} has position {} twice, or should not have it", call, position));
        }
      }
      expect(std::ssize(owners) == length, call + " leaves positions out");

      // The owners rise to the last rank, whose two stretches touch, and then fall again.
      std::int64_t position = 0;
      for (int run = 1 - ranks; run < ranks; ++run) {
        const int rank = ranks - 1 - std::abs(run);
        const std::int64_t first = position;
        while (position < length && owners[position] == rank) ++position;
        const std::int64_t stretches = run == 0 ? 2 : 1;
        const std::int64_t shortest = length / (2 * ranks);
        const std::int64_t longest = (length + 2 * ranks - 1) / (2 * ranks);
        expect(position - first >= stretches * shortest && position - first <= stretches * longest,
               fmt::format("in {}, rank {} should have {} to {} positions from {} on, and has {}",
                           call, rank, stretches * shortest, stretches * longest, first,
                           position - first));
      }
      expect(position == length, call + " should end with a stretch of rank 0");
    }
}

void check_forward() {
  for_each_test([](const Test& test, const ProcessGroup& world) {
    expect_sent(test.forward(world), world.size() - 1, test);
  });
  expect_little_memory(&Test::forward, 7);
}

void check_overlap() {
  for_each_test([](const Test& test, const ProcessGroup& world) {
    test.forward(world);
    expect(!watch.blocks.empty(), "ring_forward should call attend");
    const Positions& last = test.layout()[(world.rank() + 1) % world.size()];
    for (const auto& [first_key, overlapped] : watch.blocks) {
      expect(overlapped || std::ranges::binary_search(last, first_key),
             fmt::format("no overlap: for {}, a send and a receive should be under way while you "
                         "attend to the keys from position {} on",
                         test.name(), first_key));
    }
  });
}

void check_backward() {
  for_each_test([](const Test& test, const ProcessGroup& world) {
    expect_sent(test.backward(world), 2 * world.size(), test);
  });
  expect_little_memory(&Test::backward, 13);
}

/// Each step lasts as long as its busiest rank. A time of 1 means that no rank ever idles.
double causal_time(const Layout& layout) {
  const std::size_t ranks = layout.size();
  double time = 0;
  double all_pairs = 0;
  for (std::size_t step = 0; step < ranks; ++step) {
    double busiest = 0;
    for (std::size_t rank = 0; rank < ranks; ++rank) {
      const Block block{.query_positions = layout[rank],
                        .key_positions = layout[(rank + ranks - step) % ranks],
                        .causal = true};
      const double pairs = sg::sum(visible_in(block)).item();
      busiest = std::max(busiest, pairs);
      all_pairs += pairs;
    }
    time += busiest;
  }
  return time * ranks / all_pairs;
}

/// Applies the handout's formulas to the card and the link of its third question.
void print_hidden_messages() {
  constexpr double operations_per_second = 1e14;
  constexpr double bytes_per_second = 5e10;
  constexpr double width = 128;
  fmt::print("\nOne step by the formulas, in microseconds, with d = {}, F = {:g} and beta = {:g}\n",
             width, operations_per_second, bytes_per_second);
  fmt::print("positions on each rank   computing   sending\n");
  for (const int positions : {1000, 2000, 4000, 8000}) {
    fmt::print("{:22}{:12.1f}{:10.1f}\n", positions,
               1e6 * 4 * width * positions * positions / operations_per_second,
               1e6 * 8 * width * positions / bytes_per_second);
  }
  fmt::print("The messages are hidden from {:.0f} positions on each rank\n",
             2 * operations_per_second / bytes_per_second);
}

void measure() {
  constexpr std::int64_t length = 256;
  fmt::print("Forward over {} positions: a piece and what rank 0 sends and holds, in kB, and the\n",
             length);
  fmt::print("causal time as a multiple of that with perfectly shared work\n");
  fmt::print("ranks   piece    sent    held   consecutive   zigzag\n");
  for (const int ranks : {2, 4, 8}) {
    const Test test(zigzag(length, ranks), true);
    const double piece = kilobytes(4 * length / ranks * (features + value_features));
    on_ranks(ranks, [&](ProcessGroup& world) {
      const Cost cost = test.forward(world);
      if (world.rank() != 0) return;
      fmt::print("{:5}{:8.1f}{:8.1f}{:8.1f}{:14.2f}{:9.2f}\n", ranks, piece, cost.sent * piece,
                 cost.held * piece, causal_time(consecutive(length, ranks)),
                 causal_time(test.layout()));
    });
  }
  print_hidden_messages();
}

}  // namespace

Partial attend(const Block& block) {
  return uncounted([&] {
    note_block(block);
    return plain_attention(block);
  });
}

Gradients attend_backward(const Block& block, const Partial& whole, const Tensor& grad) {
  return uncounted([&] {
    note_block(block);
    // To first order, a change in this block changes the whole output as it changes this product.
    return gradients_of(block, [&](const Partial& part) {
      return sg::sum(grad * sg::exp(part.lse - whole.lse) * (part.out - whole.out));
    });
  });
}

Transfer start_send(const Tensor& tensor, int destination, const ProcessGroup& world) {
  return start(true, tensor, destination, world);
}

Transfer start_recv(const Tensor& tensor, int source, const ProcessGroup& world) {
  return start(false, tensor, source, world);
}

void Transfer::wait() const {
  if (number_ < 0) return;
  Message message = std::exchange(watch.messages.at(number_), {});
  if (!message.tensor.defined()) return;
  try {
    message.work.wait();
  } catch (const sg::Error& error) {
    // The library's advice on a deadlock names calls that this lesson forbids.
    const std::string text = error.what();
    const std::size_t advice = text.find("use send_async");
    if (advice == std::string::npos) throw;
    throw sg::Error(text.substr(0, advice) +
                    "call both start_send and start_recv before you wait for either");
  }
  if (message.is_send) {
    expect(message.tensor.to_vector<float>() == message.copy.to_vector<float>(),
           "a tensor was changed while it was being sent, or was sent before it had arrived");
  } else {
    message.tensor.copy_(message.copy);
  }
}

int main(int argc, char** argv) {
  return run_lesson(argc, argv,
                    {{"merge", check_merge},
                     {"zigzag", check_zigzag},
                     {"forward", check_forward},
                     {"overlap", check_overlap},
                     {"backward", check_backward}},
                    measure);
}
