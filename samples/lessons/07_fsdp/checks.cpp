#include "grading/checks.h"

#include <array>
#include <cmath>

#include "fsdp.h"
#include "grading/network.h"

namespace {

using namespace course;
using ShardedLayer = decltype(&zero_layer);

std::int64_t shard_length(std::int64_t length, const ProcessGroup& world) {
  return (length + world.size() - 1) / world.size();
}

/// The header's definition of a shard, element by element.
Tensor expected_shard(const Tensor& whole, const ProcessGroup& world) {
  const std::int64_t size = shard_length(whole.numel(), world);
  const Tensor places = sg::arange(size) + world.rank() * size;
  const Tensor picked =
      sg::index_select(whole.detach(), 0, sg::clamp(places, 0, whole.numel() - 1));
  return sg::masked_fill(picked, places >= whole.numel(), 0);
}

/// Leaves values in the allocator's cache, so that padding which was never written is not 0.
void soil_memory(std::int64_t length, const ProcessGroup& world) {
  const std::int64_t size = shard_length(length, world);
  const Tensors used{sg::ones({size}), sg::ones({size}), sg::ones({size * world.size()}),
                     sg::ones({size * world.size()})};
}

struct Traffic {
  std::int64_t gathers;
  std::int64_t scatters;
  std::int64_t floats;
};

Traffic traffic_since(const sg::dist::CommStats& before, const ProcessGroup& world) {
  const sg::dist::CommStats now = world.stats();
  return {now.all_gathers - before.all_gathers, now.reduce_scatters - before.reduce_scatters,
          (now.bytes_sent - before.bytes_sent) / 4};
}

/// Each collective on a whole of `length` elements sends N - 1 shards.
void expect_traffic(const Traffic& used, std::int64_t gathers, std::int64_t scatters,
                    std::int64_t length, const std::string& what, const ProcessGroup& world) {
  const std::int64_t floats =
      (gathers + scatters) * (world.size() - 1) * shard_length(length, world);
  // The group sends small tensors by another route, which has fewer rounds and more bytes.
  const bool is_small = length <= 1024;
  expect(
      used.gathers <= gathers && used.scatters <= scatters && (is_small || used.floats <= floats),
      fmt::format("{} on {} ranks took {} all-gathers and {} reduce-scatters, and sent {} floats; "
                  "{}, {} and {} are enough",
                  what, world.size(), used.gathers, used.scatters, used.floats, gathers, scatters,
                  floats));
}

void check_shard() {
  for (const int ranks : {1, 2, 3, 5})
    on_ranks(ranks, [&](ProcessGroup& world) {
      for (const std::int64_t length : {1, 6, 30, 3001}) {
        const std::string what = fmt::format("the shard of {} floats on {} ranks", length, ranks);
        const Tensor whole = pattern({length}).clone().requires_grad_();
        soil_memory(length, world);
        const std::int64_t before = floats_held();
        const Tensor shard = take_shard(whole, world);
        const std::int64_t held = floats_held() - before;
        expect_close(shard, expected_shard(pattern({length}), world), what, 0);
        expect_close(whole, pattern({length}), "after take_shard, the whole", 0);
        expect(!shard.requires_grad(), what + " needs a gradient; detach the whole first");
        // The allocator rounds each tensor's size up a little.
        expect(!sg::sharding::shares_memory(shard, whole) && held <= shard.numel() + 256,
               what + " is a view, which keeps all of a larger tensor's memory alive");
      }
      expect(world.stats().bytes_sent == 0, "take_shard should send nothing");
    });
}

void check_collectives() {
  for (const int ranks : {1, 2, 3, 5})
    on_ranks(ranks, [&](ProcessGroup& world) {
      for (const std::int64_t length : {1, 6, 3000, 3001}) {
        const std::string what = fmt::format(" of {} floats on {} ranks", length, ranks);
        const Tensor shard = expected_shard(pattern({length}), world).requires_grad_();
        sg::dist::CommStats before = world.stats();
        const Tensor whole = gather(shard, length, world);
        expect_close(whole, pattern({length}), "the gather" + what, 0);
        expect_traffic(traffic_since(before, world), 1, 0, length, "gather", world);

        const auto column = [&](int rank) { return pattern({length, 2}, rank).select(1, 0); };
        Tensor mean = sg::zeros({length});
        for (int rank = 0; rank < ranks; ++rank) mean += column(rank) / ranks;
        for (const Tensor& own : {column(world.rank()).contiguous(), column(world.rank())}) {
          soil_memory(length, world);
          before = world.stats();
          const Tensor part = scatter_mean(own, world);
          expect_close(part, expected_shard(mean, world), "the shard of the mean" + what);
          expect_close(own, column(world.rank()), "after scatter_mean, its argument", 0);
          expect_traffic(traffic_since(before, world), 0, 1, length, "scatter_mean", world);
        }
      }
    });
}

/// A layer's weights are `matrices` pairs of a bias and a square matrix, side by side. With
/// `has_gains`, two vectors follow, which the layer saves as views of one and of three dimensions.
struct Stack {
  int depth;
  int matrices;
  std::int64_t width;
  std::int64_t samples;  // of each rank
  bool has_gains = false;

  std::int64_t length() const { return (matrices * (width + 1) + (has_gains ? 2 : 0)) * width; }
  Tensor weights(int layer) const { return pattern({length()}, layer) * (1.5 / std::sqrt(width)); }
  Tensor batch(int ranks) const { return pattern({ranks, samples, width}, 99); }

  Tensor operator()(const Tensor& flat, Tensor x) const {
    const Tensors pieces = flat.split((width + 1) * width);
    for (int pair = 0; pair < matrices; ++pair) {
      const Tensors parts = pieces[pair].split_with_sizes({width, width * width});
      x = sg::tanh(sg::linear(x, parts[1].view({width, width}), parts[0]));
    }
    if (!has_gains) return x;
    const Tensors gains = pieces.back().split(width);
    return x + x * gains[0] + (x * gains[1].view({1, 1, width})).view(x.shape());
  }
};

constexpr int steps = 2;
constexpr double rate = 0.002;

struct Step {
  Tensors weights;
  Tensor output;
  Tensor input_gradient;
  Tensors gradients;
};

/// Plain SGD on the batches of all ranks together, with nothing sharded.
std::vector<Step> train_unsharded(const Stack& stack, int ranks) {
  std::vector<Step> history(steps);
  for (int step = 0; step < steps; ++step) {
    Step& now = history[step];
    const Tensor input = stack.batch(ranks).clone().requires_grad_();
    Tensor x = input;
    for (int layer = 0; layer < stack.depth; ++layer) {
      const Tensor weights = step == 0 ? stack.weights(layer)
                                       : history[step - 1].weights[layer].detach() -
                                             rate * history[step - 1].gradients[layer];
      x = stack(now.weights.emplace_back(weights.requires_grad_()), x);
    }
    loss_of(x).backward();
    now.output = x.detach();
    now.input_gradient = input.grad() * ranks;  // a rank's own loss is a mean over fewer samples
    for (const Tensor& weights : now.weights) now.gradients.push_back(weights.grad());
  }
  return history;
}

/// What a step costs a rank, with memory in floats beyond what it held before.
struct Cost {
  Traffic traffic;
  std::int64_t after_forward;
  std::int64_t peak;
};

/// Trains as `train_unsharded` does, checks every result, and then calls `check_cost` on each step.
void train(ShardedLayer sharded_layer, const Stack& stack, int ranks,
           const std::function<void(const Cost&, const ProcessGroup&)>& check_cost) {
  const std::vector<Step> history = train_unsharded(stack, ranks);
  on_ranks(ranks, [&](ProcessGroup& world) {
    Tensors shards;
    for (const Tensor& weights : history[0].weights)
      shards.push_back(expected_shard(weights, world).requires_grad_());
    sg::optim::SGD optimizer(shards, {.lr = rate});
    int calls = 0;
    const Layer counted = [&](const Tensor& weights, const Tensor& x) {
      ++calls;
      return stack(weights, x);
    };
    for (const Step& expected : history) {
      optimizer.zero_grad();
      const Tensor input = stack.batch(ranks)[world.rank()].clone().requires_grad_();
      const sg::dist::CommStats before = world.stats();
      const std::int64_t held = floats_held();
      sg::reset_peak_memory_stats();
      Tensor x = input;
      for (const Tensor& shard : shards)
        x = sharded_layer(counted, shard, stack.length(), x, world);
      const std::int64_t after_forward = floats_held() - held;
      expect(x.requires_grad(), "autograd does not know that the output depends on the shards");
      loss_of(x).backward();
      const Cost cost{traffic_since(before, world), after_forward,
                      sg::memory_stats().peak_bytes / 4 - held};

      const std::string where = fmt::format("on {} ranks, ", ranks);
      expect_close(x, expected.output[world.rank()], where + "the output", 1e-3);
      expect_close(input.grad(), expected.input_gradient[world.rank()],
                   where + "the input's gradient", 1e-3);
      for (int layer = 0; layer < stack.depth; ++layer)
        expect_close(shards[layer].grad(), expected_shard(expected.gradients[layer], world),
                     fmt::format("{}the gradient of layer {}'s shard", where, layer), 1e-3);
      expect(std::exchange(calls, 0) == stack.depth, "a step should call each layer only once");
      check_cost(cost, world);
      optimizer.step();
    }
  });
}

void check_zero() {
  for (const int ranks : {1, 2, 3, 5}) {
    const Stack stack{.depth = 3, .matrices = 1, .width = 37, .samples = 2};
    train(zero_layer, stack, ranks, [&](const Cost& cost, const ProcessGroup& world) {
      expect_traffic(cost.traffic, 3, 3, stack.length(), "a step of 3 layers", world);
    });
    // The gradient of a sum is one number that is expanded, and so it is not contiguous.
    on_ranks(ranks, [&](ProcessGroup& world) {
      const Tensor shard = expected_shard(pattern({7}), world).requires_grad_();
      for (int pass = 0; pass < 2; ++pass) gather_weights(shard, 7, world).sum().backward();
      expect_close(shard.grad(), expected_shard(sg::ones({7}) * 2, world),
                   "the gradient after two backward passes");
    });
  }
}

void expect_memory(const Cost& cost, const Stack& stack, const ProcessGroup& world) {
  const auto layers = [&](std::int64_t floats) { return 1.0 * floats / stack.length(); };
  expect(layers(cost.after_forward) < 1,
         fmt::format(
             "after the forward of {} layers, {:.1f} layers' weights are still held{}", stack.depth,
             layers(cost.after_forward),
             stack.has_gains ? "; these layers save views of one, two and three dimensions" : ""));
  const double beyond = layers(cost.peak - stack.depth * shard_length(stack.length(), world));
  expect(beyond <= 7, fmt::format("beside the shards and their gradients, a step of {} layers held "
                                  "{:.1f} layers' weights at its peak; 7 are enough",
                                  stack.depth, beyond));
}

void check_fsdp() {
  // With as many samples as features, the activations have the shape of the matrices.
  for (const int ranks : {1, 2, 3, 5})
    train(fsdp_layer, {.depth = 3, .matrices = 2, .width = 7, .samples = 7, .has_gains = true},
          ranks, [](const Cost& /*cost*/, const ProcessGroup& /*world*/) {});
  const Stack stack{.depth = 12, .matrices = 1, .width = 61, .samples = 1};
  for (const int ranks : {3, 5})
    train(fsdp_layer, stack, ranks, [&](const Cost& cost, const ProcessGroup& world) {
      expect_traffic(cost.traffic, 24, 12, stack.length(), "a step of 12 layers", world);
      expect_memory(cost, stack, world);
    });
  // These layers save several views, so their gathers are counted only in the next problem.
  const Stack gained{.depth = 4, .matrices = 1, .width = 61, .samples = 1, .has_gains = true};
  train(fsdp_layer, gained, 3,
        [&](const Cost& cost, const ProcessGroup& world) { expect_memory(cost, gained, world); });
}

void check_gather_once() {
  const Stack stack{.depth = 12, .matrices = 2, .width = 61, .samples = 1, .has_gains = true};
  for (const int ranks : {2, 5})
    train(fsdp_layer, stack, ranks, [&](const Cost& cost, const ProcessGroup& world) {
      expect_traffic(cost.traffic, 24, 12, stack.length(),
                     "a step of 12 layers that each save four views", world);
      expect_memory(cost, stack, world);
    });
}

constexpr Stack measured{.depth = 16, .matrices = 1, .width = 63, .samples = 1};

/// The peak memory and the traffic of Adam's second step, as multiples of the model.
struct Usage {
  double peak;
  double sent;
};

Usage cost_with_adam(const Tensors& parameters, const std::function<Tensor(Tensor)>& forward,
                     const ProcessGroup& world) {
  sg::optim::Adam optimizer(parameters);
  sg::dist::CommStats before;
  for (int step = 0; step < 2; ++step) {
    before = world.stats();
    optimizer.zero_grad();
    sg::reset_peak_memory_stats();
    loss_of(forward(pattern({1, measured.width}, world.rank()))).backward();
    optimizer.step();
  }
  const double model = 1.0 * measured.depth * measured.length();
  return {sg::memory_stats().peak_bytes / (4 * model), traffic_since(before, world).floats / model};
}

Usage cost_of_sharding(ShardedLayer sharded_layer, const ProcessGroup& world) {
  Tensors shards;
  shards.reserve(measured.depth);
  for (int layer = 0; layer < measured.depth; ++layer)
    shards.push_back(take_shard(measured.weights(layer), world).requires_grad_());
  const auto forward = [&](Tensor x) {
    for (const Tensor& shard : shards)
      x = sharded_layer(measured, shard, measured.length(), x, world);
    return x;
  };
  return cost_with_adam(shards, forward, world);
}

Usage cost_of_ddp(const ProcessGroup& world) {
  const sg::dist::DDP model(make_network(measured.depth, measured.width), world);
  return cost_with_adam(model.parameters(), [&](const Tensor& x) { return model(x); }, world);
}

void measure() {
  fmt::print("A rank's peak memory and what it sends, in a step of Adam on 16 layers, in models\n");
  fmt::print("             DDP            ZeRO           FSDP\n");
  fmt::print("ranks     peak  sent     peak  sent     peak  sent\n");
  std::map<int, std::array<Usage, 3>> by_ranks;
  for (const int ranks : {2, 4, 5, 6, 8})
    on_ranks(ranks, [&](ProcessGroup& world) {
      const Usage zero = cost_of_sharding(zero_layer, world);
      const Usage fsdp = cost_of_sharding(fsdp_layer, world);
      const Usage ddp = cost_of_ddp(world);
      if (world.rank() == 0) by_ranks[ranks] = {ddp, zero, fsdp};
    });
  for (const auto& [ranks, methods] : by_ranks) {
    fmt::print("{:5}", ranks);
    for (const Usage& usage : methods) fmt::print("{:9.2f}{:6.2f}", usage.peak, usage.sent);
    fmt::print("\n");
  }

  constexpr double model_gb = 7 * 4;
  constexpr double card_gb = 24;
  fmt::print(
      "\nThe same peaks in GB for 7 billion weights, and whether they fit a card of 24 GB\n");
  fmt::print("cards{:>15}{:>15}{:>15}\n", "DDP", "ZeRO", "FSDP");
  for (const auto& [ranks, methods] : by_ranks) {
    fmt::print("{:5}", ranks);
    for (const Usage& usage : methods) {
      const double peak_gb = usage.peak * model_gb;
      fmt::print("{:11.1f}{:>4}", peak_gb, peak_gb <= card_gb ? "yes" : "no");
    }
    fmt::print("\n");
  }
}

}  // namespace

int main(int argc, char** argv) {
  return run_lesson(argc, argv,
                    {{"shard", check_shard},
                     {"collectives", check_collectives},
                     {"zero", check_zero},
                     {"fsdp", check_fsdp},
                     {"gather_once", check_gather_once}},
                    measure);
}
