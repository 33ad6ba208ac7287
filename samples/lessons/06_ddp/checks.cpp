#include "grading/checks.h"

#include <algorithm>

#include "ddp.h"
#include "grading/network.h"
#include "grading/trace.h"

namespace {

using namespace course;
using Attach = void (*)(const Tensors&, const ProcessGroup&);
/// Each group lists parameters by their places: layer k has the weight 2k and the bias 2k + 1.
using Groups = std::vector<std::vector<int>>;

constexpr int depth = 4;
constexpr std::int64_t width = 7;

std::vector<Tensors> pick(const Tensors& parameters, const Groups& groups) {
  std::vector<Tensors> picked(groups.size());
  for (std::size_t i = 0; i < groups.size(); ++i)
    for (const int place : groups[i]) picked[i].push_back(parameters.at(place));
  return picked;
}

/// Runs forward and backward. Element k of the result is the number of all-reduces that had been
/// started when backward began layer k.
std::vector<std::int64_t> watch_backward(const Network& network, Tensor x,
                                         const ProcessGroup& world) {
  const std::int64_t before = world.stats().all_reduces;
  std::vector<std::int64_t> started;
  for (const auto& layer : *network.layers) {
    x = sg::tanh(layer(x));
    x.register_hook([&, index = started.size()](const Tensor& /*grad*/) {
      started[index] = world.stats().all_reduces - before;
      const sg::TraceScope mark(fmt::format("layer {}", index));
      return Tensor();
    });
    started.push_back(0);
  }
  loss_of(x).backward();
  return started;
}

/// Checks that a message starts neither before its gradients exist, nor later than that.
void expect_prompt_starts(const std::vector<std::int64_t>& started, const Groups& messages) {
  for (int layer = depth - 1; layer >= 0; --layer) {
    const std::int64_t due = std::ranges::count_if(messages, [&](const std::vector<int>& places) {
      return std::ranges::min(places) / 2 > layer;
    });
    expect(started[layer] == due,
           fmt::format("when backward came to layer {}, {} all-reduces had been started, and the "
                       "gradients for {} were ready",
                       layer, started[layer], due));
  }
}

/// What the library sends for these messages, if each parameter is padded by up to 16 floats.
std::int64_t most_bytes(const std::vector<Tensors>& messages, const ProcessGroup& world) {
  const std::int64_t before = world.stats().bytes_sent;
  for (const Tensors& message : messages)
    world.all_reduce(sg::zeros({floats_in(message) + 16 * std::ssize(message)}));
  return world.stats().bytes_sent - before;
}

/// Trains beside a model that sees all ranks' samples. `attach` is called for each of `groups`, and
/// should send `messages`. The third backward adds to the gradients of the second.
void check_training(Attach attach, const Groups& groups, const Groups& messages,
                    const ProcessGroup& world) {
  const auto network = make_network(depth, width);
  const auto plain = make_network(depth, width);
  const Tensors parameters = network.parameters();
  const Tensors expected = plain.parameters();
  const std::vector<Tensors> picked = pick(parameters, groups);
  for (const Tensors& group : picked) attach(group, world);
  const std::int64_t byte_limit = most_bytes(pick(parameters, messages), world);

  for (const int pass : {1, 2, 3, 4}) {
    const std::string where = fmt::format("backward {} on {} ranks", pass, world.size());
    const Tensor batch = pattern({world.size(), 3, width}, pass);
    loss_of(plain(batch)).backward();
    const sg::dist::CommStats before = world.stats();
    const std::vector<std::int64_t> started = watch_backward(*network, batch[world.rank()], world);
    const sg::dist::CommStats after = world.stats();

    // A single rank has nothing to average, and may skip its all-reduces.
    const std::int64_t calls = after.all_reduces - before.all_reduces;
    expect(
        world.size() == 1 || calls == std::ssize(messages),
        fmt::format("{} made {} all-reduces, and should make {}", where, calls, messages.size()));
    for (std::size_t i = 0; i < parameters.size(); ++i)
      expect_close(parameters[i].grad(), expected[i].grad(),
                   fmt::format("the gradient of parameter {} after {}", i, where));
    if (world.size() > 1) expect_prompt_starts(started, messages);
    expect(after.bytes_sent - before.bytes_sent <= byte_limit,
           fmt::format("{} sent {} bytes, and its gradients need at most {}", where,
                       after.bytes_sent - before.bytes_sent, byte_limit));
    if (pass == 2) continue;
    for (const Tensors& trained : {parameters, expected}) {
      sg::optim::SGD optimizer(trained, {.lr = 0.05});
      optimizer.step();
      optimizer.zero_grad();
    }
  }
}

/// A backward as rank 0 saw it.
struct Events {
  std::vector<std::int64_t> started;
  /// A digit where backward began that layer, and `w` where it called `wait`.
  std::string order;
};

Events trace_backward(const Network& network, const Tensor& batch, const ProcessGroup& world) {
  Events events;
  const auto step = [&] { events.started = watch_backward(network, batch, world); };
  for (const Span& span : spans_of(world, step)) {
    if (span.rank != 0) continue;
    if (span.category == "wait") events.order += 'w';
    if (span.name.starts_with("layer ")) events.order += span.name.back();
  }
  return events;
}

void check_hooks() {
  for (const int ranks : {1, 2, 3, 5})
    on_ranks(ranks, [](ProcessGroup& world) {
      check_training(average_each, {{0, 1, 2, 3, 4, 5, 6, 7}},
                     {{0}, {1}, {2}, {3}, {4}, {5}, {6}, {7}}, world);
    });
}

void check_plan() {
  Tensors parameters;
  for (const std::int64_t rows : {5, 1, 30, 2, 3, 5}) parameters.push_back(pattern({rows, 2}));
  const std::map<std::int64_t, std::string> plans{
      {0, "[5][4][3][2][1][0]"}, {40, "[5][43][2][1][0]"}, {79, "[54][3][2][10]"},
      {80, "[543][2][10]"},      {320, "[5432][10]"},      {1000, "[543210]"}};
  for (const auto& [capacity, due] : plans) {
    std::string plan;
    for (const Tensors& bucket : plan_buckets(parameters, capacity)) {
      plan += '[';
      for (const Tensor& member : bucket) {
        const auto found = std::ranges::find_if(
            parameters, [&](const Tensor& parameter) { return parameter.is_same(member); });
        expect(found != parameters.end(), "a bucket should hold the parameters, and not copies");
        plan += std::to_string(found - parameters.begin());
      }
      plan += ']';
    }
    expect(plan == due, fmt::format("parameters 0 to 5 have 40, 8, 240, 16, 24 and 40 bytes; for a "
                                    "capacity of {} the buckets are {}, and should be {}",
                                    capacity, plan, due));
  }
  expect(plan_buckets({}, 100).empty(), "no parameters should give no buckets");
}

void check_bucket() {
  // The gradient that fills a bucket may be its first, a middle one or its last.
  for (const Groups& buckets :
       {Groups{{7, 6, 5, 4, 3, 2, 1, 0}}, Groups{{7}, {4, 6}, {5, 2, 3}, {1, 0}},
        Groups{{6, 0, 7, 1}, {2, 3, 4, 5}}})
    for (const int ranks : {1, 2, 3, 5})
      on_ranks(ranks, [&](ProcessGroup& world) {
        check_training(average_together, buckets, buckets, world);
      });
}

void check_overlap() {
  const Groups groups{{7, 6}, {5, 4, 3}, {2, 1, 0}};
  for (const int ranks : {2, 3})
    on_ranks(ranks, [&](ProcessGroup& world) {
      const auto network = make_network(depth, width);
      const std::vector<Tensors> buckets = pick(network.parameters(), groups);
      for (const Tensors& bucket : buckets) average_together(bucket, world);
      for (const int pass : {1, 2}) {
        const Events events = trace_backward(*network, pattern({3, width}, world.rank()), world);
        if (world.rank() != 0) continue;
        const std::string seen = fmt::format(
            "backward {} went {}, where a digit is a layer and w is a wait: ", pass, events.order);
        expect(events.order.starts_with("3210"), seen + "it waited while it had layers left to do");
        expect(std::ranges::count(events.order, 'w') >= std::ssize(groups),
               seen + "it returned without waiting for each of its 3 buckets");
        expect_prompt_starts(events.started, groups);
      }
      check_training(average_together, groups, groups, world);
    });
}

void check_shares() {
  using Counts = std::vector<std::int64_t>;
  for (const Counts& counts : {Counts{4}, Counts{3, 3}, Counts{5, 1, 2}, Counts{0, 2, 7, 0, 2}})
    on_ranks(static_cast<int>(counts.size()), [&](ProcessGroup& world) {
      // The second step has other counts, as the last batch of an epoch has.
      for (const int factor : {3, 1}) {
        Tensors all;
        for (int rank = 0; rank < world.size(); ++rank)
          all.push_back(pattern({factor * counts[rank]}, rank) + 2);
        const Tensor whole = sg::cat(all);
        const Tensor losses = all[world.rank()].clone().requires_grad_();
        const std::string where = fmt::format("with {} of {} samples on this one of {} ranks",
                                              losses.numel(), whole.numel(), world.size());

        bool reached = false;
        losses.register_post_accumulate_grad_hook([&] { reached = true; });

        const Tensor loss = loss_of_share(losses, world);
        expect(loss.defined() && loss.numel() == 1 && loss.requires_grad(),
               where + ", the result is not a scalar that backward can start from");
        expect_close(losses, all[world.rank()], where + ", `losses` after the call");
        loss.backward();
        expect(reached,
               where +
                   ", backward does not reach `losses`. It must, even if they are empty: otherwise "
                   "this rank's hooks never run, and the others wait for it in vain");
        const Tensor mean = loss.detach().reshape({}).clone();
        world.all_reduce(mean, sg::dist::ReduceOp::avg);
        expect_close(mean, sg::mean(whole), where + ", the mean of the ranks' results");
        if (losses.numel() == 0) continue;
        expect_close(losses.grad() / world.size(), sg::ones_like(losses) / whole.numel(),
                     where + ", the weight of a sample in the averaged gradient");
      }
    });
}

/// Rank 1 leaves out the middle one of three layers.
void skip_a_layer(ProcessGroup& world) {
  const auto network = make_network(3, width);
  const Tensors parameters = network.parameters();
  average_each(parameters, world);
  Tensor x = pattern({2, width}, world.rank());
  int index = 0;
  for (const auto& layer : *network->layers)
    if (index++ != 1 || world.rank() != 1) x = sg::tanh(layer(x));
  loss_of(x).backward();
}

void measure() {
  fmt::print("Backward through 8 layers of 4,224 bytes each, on 2 ranks\n");
  fmt::print("capacity   all-reduces   gradients on their way before layer 0   layers and waits\n");
  for (const std::int64_t capacity : {0, 4224, 2 * 4224, 4 * 4224, 8 * 4224})
    on_ranks(2, [&](ProcessGroup& world) {
      const auto network = make_network(8, 32);
      const std::vector<Tensors> buckets = plan_buckets(network.parameters(), capacity);
      for (const Tensors& bucket : buckets) average_together(bucket, world);
      const Events events = trace_backward(*network, pattern({2, 32}, world.rank()), world);
      if (world.rank() != 0) return;
      std::int64_t early = 0;
      for (std::int64_t i = 0; i < events.started[0]; ++i) early += floats_in(buckets.at(i));
      fmt::print("{:8}{:14}{:39.1f}%   {}\n", capacity, world.stats().all_reduces,
                 100.0 * early / floats_in(network.parameters()), events.order);
    });

  fmt::print("With average_each, when rank 1 of 2 skips one of 3 layers:\n");
  try {
    on_ranks(2, skip_a_layer);
    fmt::print("no error\n");
  } catch (const sg::Error& error) {
    fmt::print("{}\n", error.what());
  }
}

}  // namespace

int main(int argc, char** argv) {
  return run_lesson(argc, argv,
                    {{"hooks", check_hooks},
                     {"plan", check_plan},
                     {"bucket", check_bucket},
                     {"overlap", check_overlap},
                     {"shares", check_shares}},
                    measure);
}
