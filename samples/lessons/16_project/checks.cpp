#include "grading/checks.h"

#include <algorithm>
#include <cmath>

#include "project.h"

namespace {

using namespace course;

/// The sizes below give each block a number of weights that the ranks cannot divide evenly.
struct Size {
  std::int64_t layers;
  std::int64_t width;
  std::int64_t hidden;
  std::int64_t positions;  // of a row
};

constexpr Size small{.layers = 3, .width = 22, .hidden = 45, .positions = 8};
/// Its rows are short, so that the weights take far more memory than the activations.
constexpr Size deep{.layers = 16, .width = 62, .hidden = 251, .positions = 2};

// Adam's usual eps would blow up the rounding errors in gradients that should be 0.
constexpr AdamWSettings adamw{.beta1 = 0.8, .beta2 = 0.95, .eps = 1e-4, .weight_decay = 0.2};
constexpr double max_norm = 1.2;
double rate_at(int step) { return 0.01 * std::min(1.0, (step + 1) / 4.0); }

/// The same weights every time, on every rank.
Model make_model(const Size& size) {
  sg::manual_seed(0);
  auto model = sg::nn::make<samples::Gpt>(samples::DecoderConfig{.vocab = 27,
                                                                 .positions = 8,
                                                                 .layers = size.layers,
                                                                 .heads = 2,
                                                                 .width = size.width,
                                                                 .feed_forward = size.hidden});
  // Biases start as 0 and norms as 1, which would hide a mix-up of two of them.
  const sg::NoGrad no_grad;
  int seed = 0;
  for (const Tensor& parameter : model.parameters())
    if (parameter.dim() == 1) parameter += 0.05 * pattern(parameter.shape(), ++seed);
  return model;
}

struct Batch {
  Tensor ids;
  Tensor targets;
};

/// The rows of the ranks from `first` up to `end`. Each rank has 1, 2 or 3 pieces of a text.
Batch rows_of(int first, int end, int step, const Size& size) {
  constexpr std::string_view text =
      "a rank keeps one shard of every block and borrows the other shards when it needs them ";
  std::vector<std::int64_t> letters;
  for (int rank = first; rank < end; ++rank)
    for (int row = 0; row <= (2 * rank + step) % 3; ++row)
      for (std::int64_t i = 0; i <= size.positions; ++i) {
        const char letter = text[(37 * step + 29 * rank + 11 * row + i) % text.size()];
        letters.push_back(letter == ' ' ? 26 : letter - 'a');
      }
  const Tensor rows = sg::from_data(letters, {-1, size.positions + 1});
  return {rows.slice(1, 0, size.positions).contiguous(), rows.slice(1, 1).contiguous()};
}

Batch own_rows(int step, const Size& size, const ProcessGroup& world) {
  return rows_of(world.rank(), world.rank() + 1, step, size);
}

double count_weights(const Model& model) {
  return static_cast<double>(floats_in(model.parameters()));
}

/// The student's GPT. Its memory is counted in models, from before the model was made.
class Yours {
 public:
  Yours(const Size& size, const ProcessGroup& world) : ranks_(world.size()) {
    const Model model = make_model(size);
    weights = count_weights(model);
    gpt = std::make_unique<ShardedGpt>(model, world, adamw);
  }

  void expect_sharded(const std::string& after) const {
    const double held = (floats_held() - held_before) / weights;
    expect(held <= 6.0 / ranks_,
           fmt::format("after {} on {} ranks, this one holds {:.2f} times the model's weights; the "
                       "limit between calls is 6/N = {:.2f}",
                       after, ranks_, held, 6.0 / ranks_));
  }

  std::int64_t held_before = floats_held();
  double weights = 0;
  std::unique_ptr<ShardedGpt> gpt;

 private:
  int ranks_;
};

void expect_number(double yours, double expected, const std::string& what,
                   double tolerance = 1e-4) {
  expect(std::abs(yours - expected) <= tolerance * expected,
         fmt::format("{} is {:.6g}, and should be {:.6g}", what, yours, expected));
}

void expect_tensors(const Tensors& yours, const sg::nn::NamedTensors& expected,
                    const std::string& what, double tolerance) {
  expect(yours.size() == expected.size(),
         fmt::format("there are {} tensors for {} parameters", yours.size(), expected.size()));
  for (std::size_t i = 0; i < yours.size(); ++i)
    expect_close(yours[i], expected[i].second, what + " " + expected[i].first, tolerance);
}

void check_shards() {
  const Model whole = make_model(small);
  sg::nn::NamedTensors expected = whole->named_parameters();
  for (auto& [name, tensor] : expected) tensor = tensor.detach().clone();
  for (const int ranks : {1, 2, 3, 8})
    on_ranks(ranks, [&](ProcessGroup& world) {
      const Yours yours(small, world);
      yours.expect_sharded("the constructor");
      for (int call = 0; call < 2; ++call)
        expect_tensors(yours.gpt->full_weights(), expected, fmt::format("on {} ranks,", ranks), 0);
      yours.expect_sharded("full_weights");
    });
}

/// One model without shards, after a backward on all ranks' rows of each of the first `batches`.
struct Unsharded {
  Unsharded(int batches, int ranks) {
    const Model model = make_model(small);
    for (int step = 0; step < batches; ++step) {
      const Batch batch = rows_of(0, ranks, step, small);
      const Tensor mean = model(batch.ids, batch.targets);
      mean.backward();
      loss = mean.item();
    }
    norm = sg::optim::grad_norm(model.parameters()).item();
    for (const auto& [name, parameter] : model->named_parameters())
      gradients.emplace_back(name, parameter.grad());
  }

  double loss = 0;  // of the last batch
  double norm = 0;
  sg::nn::NamedTensors gradients;
};

void check_gradients() {
  for (const int ranks : {1, 2, 3, 8}) {
    const std::vector<Unsharded> expected{{1, ranks}, {2, ranks}};
    on_ranks(ranks, [&](ProcessGroup& world) {
      const Yours yours(small, world);
      for (int call = 0; call < 2; ++call) {
        const std::string when = fmt::format("after backward {} on {} ranks, ", call + 1, ranks);
        const Batch batch = own_rows(call, small, world);
        expect_number(yours.gpt->backward(batch.ids, batch.targets), expected[call].loss,
                      when + "the loss");
        expect_tensors(yours.gpt->full_gradients(), expected[call].gradients,
                       when + "the gradient of", 1e-3);
        yours.expect_sharded("backward");
      }
    });
  }
}

void check_clip() {
  for (const int ranks : {1, 2, 5}) {
    const Unsharded expected(1, ranks);
    const auto with_norm = [&](double norm) {
      sg::nn::NamedTensors scaled = expected.gradients;
      for (auto& [name, gradient] : scaled) gradient = gradient * (norm / expected.norm);
      return scaled;
    };
    const sg::nn::NamedTensors clipped = with_norm(expected.norm / 4);
    const sg::nn::NamedTensors tiny = with_norm(0.75e-6);
    on_ranks(ranks, [&](ProcessGroup& world) {
      const std::string where = fmt::format("on {} ranks, ", ranks);
      const Yours yours(small, world);
      const Batch batch = own_rows(0, small, world);
      yours.gpt->backward(batch.ids, batch.targets);
      expect_number(yours.gpt->clip(2 * expected.norm), expected.norm, where + "the norm");
      expect_tensors(yours.gpt->full_gradients(), expected.gradients,
                     where + "with a norm below the limit, the gradient of", 1e-3);
      expect_number(yours.gpt->clip(expected.norm / 4), expected.norm,
                    where + "the norm before clipping");
      expect_tensors(yours.gpt->full_gradients(), clipped, where + "the clipped gradient of", 1e-3);
      // The 1e-6 in the divisor shows only when the norm is about as small.
      yours.gpt->clip(1e-6);
      expect_number(yours.gpt->clip(1.5e-6), 1e-6, where + "the norm after clip(1e-6)", 1e-3);
      expect_tensors(yours.gpt->full_gradients(), tiny,
                     where +
                         "at a norm of 1e-6, clip(1.5e-6) should multiply by 1.5e-6 / (norm + "
                         "1e-6), but the gradient of",
                     1e-3);
      yours.expect_sharded("clip");
    });
  }
}

/// What training gave, and what its last step cost this rank, in multiples of the model's weights.
struct History {
  std::vector<double> losses;
  std::vector<double> norms;
  sg::nn::NamedTensors weights;
  double peak = 0;
  double sent = 0;
  std::int64_t collectives = 0;
  /// The most that one call held beyond what was held before it.
  double most_added = 0;
  std::string greediest_call;

  void count_traffic(const sg::dist::CommStats& before, const sg::dist::CommStats& after,
                     double model) {
    const auto calls = [](const sg::dist::CommStats& stats) {
      return stats.all_reduces + stats.all_gathers + stats.reduce_scatters + stats.all_to_alls +
             stats.broadcasts + stats.barriers + stats.sends;
    };
    collectives = calls(after) - calls(before);
    sent = (after.bytes_sent - before.bytes_sent) / (4 * model);
  }
};

enum class Strategy : std::uint8_t { ddp, fsdp };

History train_library(Strategy strategy, const Size& size, int steps, const ProcessGroup& world) {
  const std::int64_t held_before = floats_held();
  const Model plain = make_model(size);
  const double weights = count_weights(plain);
  using Parallel = sg::dist::Parallel<samples::Gpt>;
  const Parallel model = strategy == Strategy::ddp ? Parallel(sg::dist::DDP(plain, world))
                                                   : Parallel(sg::dist::FSDP(plain, world));
  Tensors matrices;
  Tensors vectors;
  for (const Tensor& parameter : model.parameters())
    (parameter.dim() == 2 ? matrices : vectors).push_back(parameter);
  sg::optim::AdamOptions options{
      .betas = {adamw.beta1, adamw.beta2}, .eps = adamw.eps, .weight_decay = adamw.weight_decay};
  sg::optim::AdamW optimizer(matrices, options);
  options.weight_decay = 0;
  optimizer.add_param_group(vectors, options);

  History history;
  for (int step = 0; step < steps; ++step) {
    const Batch batch = own_rows(step, size, world);
    const double mean_rows = 1.0 * rows_of(0, world.size(), step, size).ids.size(0) / world.size();
    const sg::dist::CommStats before = world.stats();
    sg::reset_peak_memory_stats();
    const Tensor loss = model(batch.ids, batch.targets) * (batch.ids.size(0) / mean_rows);
    loss.backward();
    const Tensor mean = loss.detach().clone();
    world.all_reduce(mean, sg::dist::ReduceOp::avg);
    history.losses.push_back(mean.item());
    history.norms.push_back(sg::optim::clip_grad_norm_(model.parameters(), max_norm).item());
    for (const int group : {0, 1}) optimizer.param_group(group).settings["lr"] = rate_at(step);
    optimizer.step();
    optimizer.zero_grad();
    history.peak = (sg::memory_stats().peak_bytes / 4.0 - held_before) / weights;
    history.count_traffic(before, world.stats(), weights);
  }
  for (const auto& [name, parameter] : model->named_parameters())
    history.weights.emplace_back(name, parameter.full_tensor());
  return history;
}

History train_yours(const Yours& yours, const Size& size, int steps, const ProcessGroup& world) {
  History history;
  const auto watch = [&](const std::string& name, const std::function<void()>& call) {
    const std::int64_t held = floats_held();
    sg::reset_peak_memory_stats();
    call();
    const double peak = sg::memory_stats().peak_bytes / 4.0;
    history.peak = std::max(history.peak, (peak - yours.held_before) / yours.weights);
    if (const double added = (peak - held) / yours.weights; added > history.most_added) {
      history.most_added = added;
      history.greediest_call = name;
    }
    yours.expect_sharded(name);
  };
  for (int step = 0; step < steps; ++step) {
    history.peak = history.most_added = 0;
    const Batch batch = own_rows(step, size, world);
    const sg::dist::CommStats before = world.stats();
    watch("backward",
          [&] { history.losses.push_back(yours.gpt->backward(batch.ids, batch.targets)); });
    watch("clip", [&] { history.norms.push_back(yours.gpt->clip(max_norm)); });
    watch("step", [&] { yours.gpt->step(rate_at(step)); });
    history.count_traffic(before, world.stats(), yours.weights);
  }
  return history;
}

void expect_same_steps(const History& yours, const History& library, int ranks) {
  for (std::size_t step = 0; step < library.losses.size(); ++step) {
    const std::string when = fmt::format("in step {} on {} ranks, ", step + 1, ranks);
    expect_number(yours.losses[step], library.losses[step], when + "the loss", 2e-4);
    expect_number(yours.norms[step], library.norms[step], when + "the gradients' norm", 1e-3);
  }
}

void check_training() {
  constexpr int steps = 12;
  for (const int ranks : {1, 2, 3, 5})
    on_ranks(ranks, [&](ProcessGroup& world) {
      const History library = train_library(Strategy::fsdp, small, steps, world);
      const Yours yours(small, world);
      expect_same_steps(train_yours(yours, small, steps, world), library, ranks);
      expect_tensors(yours.gpt->full_weights(), library.weights,
                     fmt::format("after {} steps on {} ranks,", steps, ranks), 1e-3);
    });
}

void check_memory() {
  for (const int ranks : {6, 8})
    on_ranks(ranks, [&](ProcessGroup& world) {
      const History yours = train_yours(Yours(deep, world), deep, 2, world);
      const History ddp = train_library(Strategy::ddp, deep, 2, world);
      expect_same_steps(yours, ddp, ranks);
      expect(yours.most_added <= 0.9, fmt::format("on {} ranks, memory rose by {:.2f} times the "
                                                  "model's weights during {}; the limit is 0.9",
                                                  ranks, yours.most_added, yours.greediest_call));
      expect(yours.peak <= ddp.peak / 2,
             fmt::format("on {} ranks, a step peaks at {:.2f} times the model's weights, which is "
                         "more than half of DDP's {:.2f}",
                         ranks, yours.peak, ddp.peak));
    });
}

void check_traffic() {
  constexpr Size size{.layers = 6, .width = 38, .hidden = 75, .positions = 4};
  for (const int ranks : {2, 5})
    on_ranks(ranks, [&](ProcessGroup& world) {
      const History yours = train_yours(Yours(size, world), size, 2, world);
      expect_same_steps(yours, train_library(Strategy::fsdp, size, 2, world), ranks);
      const std::int64_t enough = 3 * (size.layers + 1) + 4;
      expect(
          yours.collectives <= enough,
          fmt::format(
              "a step of {} blocks took {} collectives, counting each send as one; {} are enough",
              size.layers, yours.collectives, enough));
      const double limit = 1.05 * 3 * (ranks - 1) / ranks;
      expect(
          yours.sent <= limit,
          fmt::format("in a step on {} ranks, this one sent {:.2f} times the model's weights; the "
                      "limit is {:.2f}",
                      ranks, yours.sent, limit));
    });
}

void measure() {
  on_ranks(3, [](ProcessGroup& world) {
    constexpr int steps = 61;
    const History yours = train_yours(Yours(small, world), small, steps, world);
    const History library = train_library(Strategy::fsdp, small, steps, world);
    if (world.rank() != 0) return;
    fmt::print("The loss of a GPT of 3 blocks on 3 ranks\n step     yours   library\n");
    for (int step = 0; step < steps; step += 10)
      fmt::print("{:5}{:10.6f}{:10.6f}\n", step + 1, yours.losses[step], library.losses[step]);
  });
  on_ranks(8, [](ProcessGroup& world) {
    const auto show = [&](const char* name, const History& history) {
      if (world.rank() != 0) return;
      fmt::print("{:14}{:6.2f}{:6.2f}{:13}\n", name, history.peak, history.sent,
                 history.collectives);
    };
    if (world.rank() == 0) {
      fmt::print("\nA step of 16 blocks on 8 ranks, with memory and traffic in models\n");
      fmt::print("                peak  sent  collectives\n");
    }
    show("yours", train_yours(Yours(deep, world), deep, 2, world));
    show("library's FSDP", train_library(Strategy::fsdp, deep, 2, world));
    show("library's DDP", train_library(Strategy::ddp, deep, 2, world));
  });
}

}  // namespace

int main(int argc, char** argv) {
  return run_lesson(argc, argv,
                    {{"shards", check_shards},
                     {"gradients", check_gradients},
                     {"clip", check_clip},
                     {"training", check_training},
                     {"memory", check_memory},
                     {"traffic", check_traffic}},
                    measure);
}
