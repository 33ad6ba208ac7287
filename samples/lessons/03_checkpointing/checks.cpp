#include "grading/checks.h"

#include <algorithm>
#include <numeric>

#include "checkpointing.h"

namespace {

using namespace course;
using Layers = std::vector<Segment>;
using Lengths = std::vector<int>;
using Forward = std::function<Tensor(const Layers&, const Tensor&)>;

// The activations are much larger than the parameters, so that memory can be counted in them.
constexpr std::int64_t batch = 2048;
constexpr std::int64_t width = 4;
constexpr double activation_bytes = 4.0 * batch * width;

/// Layers of tanh(linear(x)), each of which keeps one activation. They count their calls in `runs`.
Layers make_layers(int depth, int& runs) {
  Layers layers;
  for (int i = 0; i < depth; ++i) {
    const Tensor weight = (sg::eye(width) + pattern({width, width}, i) / 8).requires_grad_();
    const Tensor bias = (pattern({width}, i) / 20).requires_grad_();
    const auto forward = [weight, bias, &runs](const Tensor& x) {
      ++runs;
      return sg::tanh(sg::linear(x, weight, bias));
    };
    layers.push_back({forward, {weight, bias}});
  }
  return layers;
}

Tensor plainly(const Layers& layers, const Tensor& x) {
  Tensor h = x;
  for (const Segment& layer : layers) h = layer.forward(h);
  return h;
}

struct Outcome {
  Tensor loss;
  Tensors leaves;  // the parameters, after the input if that needs a gradient
  int runs = 0;
  double held = 0;  // between forward and backward, in activations
  double peak = 0;
};

/// Runs forward and backward `rounds` times, without clearing the gradients.
Outcome run(const Forward& forward, int depth, bool input_needs_grad, int rounds = 1) {
  static const Tensor input = pattern({batch, width}, 1);
  static const Tensor weights = pattern({batch, width}, 2) + 0.5;
  Outcome outcome;
  const Layers layers = make_layers(depth, outcome.runs);
  const Tensor x = input.clone().requires_grad_(input_needs_grad);
  if (input_needs_grad) outcome.leaves.push_back(x);
  for (const Segment& layer : layers)
    for (const Tensor& parameter : layer.parameters) outcome.leaves.push_back(parameter);

  for (int round = 0; round < rounds; ++round) {
    outcome.runs = 0;
    sg::reset_peak_memory_stats();
    const std::int64_t before = sg::memory_stats().live_bytes;
    Layers passing = layers;
    const Tensor loss = sg::sum(forward(passing, x) * weights);
    outcome.held = static_cast<double>(sg::memory_stats().live_bytes - before) / activation_bytes;
    for (Segment& layer : passing)
      layer.forward = [](const Tensor& /*x*/) -> Tensor {
        throw sg::Error("backward used the caller's segment, which may be gone; keep a copy");
      };
    expect(loss.requires_grad(), "the result needs no gradient, though the parameters do");
    loss.backward();
    outcome.peak = static_cast<double>(sg::memory_stats().peak_bytes - before) / activation_bytes;
    outcome.loss = loss.detach();
  }
  expect_close(x, input, "after backward, x");
  return outcome;
}

/// Returns the outcome of `yours`, after comparing it with that of `plain`.
Outcome compare(const Forward& yours, const Forward& plain, int depth, bool input_needs_grad) {
  Outcome outcome = run(yours, depth, input_needs_grad, 2);
  const Outcome due = run(plain, depth, input_needs_grad, 2);
  expect_close(outcome.loss, due.loss, "the loss");
  for (int i = 0; i < std::ssize(due.leaves); ++i) {
    const int parameter = input_needs_grad ? i - 1 : i;
    expect_close(outcome.leaves[i].grad(), due.leaves[i].grad(),
                 fmt::format("after two passes, the gradient of {}",
                             parameter < 0 ? "x" : fmt::format("parameter {}", parameter)));
  }
  expect(outcome.runs <= 2 * due.runs,
         fmt::format("layers ran {} times, and twice {} is enough", outcome.runs, due.runs));
  return outcome;
}

void check_recompute() {
  using Call = Tensor (*)(const Segment&, const Tensor&);
  const Call plain_call = [](const Segment& segment, const Tensor& x) {
    return segment.forward(x);
  };
  // The first layer is used in two segments and outside them, and some inputs go round a segment.
  const auto branching = [](Call call) {
    return [call](const Layers& layers, const Tensor& x) {
      const Tensor h = call(layers[1], call(layers[0], x) + x);
      const Segment no_parameters{[](const Tensor& y) { return y * y; }, {}};
      const Tensor last = call(layers[0], h);
      return last + layers[0].forward(h) * h + call(no_parameters, h);
    };
  };
  for (const bool input_needs_grad : {true, false})
    compare(branching(recompute), branching(plain_call), 2, input_needs_grad);

  const auto as_one = [](const Layers& layers, const Tensor& x) {
    Segment all{[layers](const Tensor& h) { return plainly(layers, h); }, {}};
    for (const Segment& layer : layers)
      all.parameters.insert(all.parameters.end(), layer.parameters.begin(), layer.parameters.end());
    return recompute(all, x);
  };
  for (const bool input_needs_grad : {true, false}) {
    const double held = compare(as_one, plainly, 8, input_needs_grad).held;
    expect(held < 2.5, fmt::format("after forward, a segment holds {:.0f} activations", held));
  }

  int runs = 0;
  const Layers layers = make_layers(1, runs);
  const sg::NoGrad no_grad;
  expect(!recompute(layers[0], pattern({3, width})).requires_grad() && runs == 1,
         "under NoGrad the segment should run once, and nothing should be recorded");
}

Forward in_segments(const Lengths& lengths) {
  return [lengths](const Layers& layers, const Tensor& x) {
    return run_in_segments(layers, lengths, x);
  };
}

int peak_of(const Lengths& lengths, int kept) {
  int peak = 0;
  for (int i = 0; i < std::ssize(lengths); ++i) peak = std::max(peak, i + 1 + kept * lengths[i]);
  return peak;
}

std::string text(const Lengths& lengths) {
  std::string joined;
  for (const int length : lengths) joined += fmt::format("{}{}", joined.empty() ? "" : " ", length);
  return joined;
}

void check_segments() {
  for (const Lengths& lengths :
       {Lengths{1}, Lengths{1, 3, 2}, Lengths{5, 1}, Lengths{8, 7, 6, 5, 4, 3, 2, 2}}) {
    const int depth = std::accumulate(lengths.begin(), lengths.end(), 0);
    const Outcome outcome = compare(in_segments(lengths), plainly, depth, depth % 2 == 0);
    const int most_held = static_cast<int>(lengths.size()) + lengths.back() + 1;
    const int highest = peak_of(lengths, 1) + 8;
    expect(outcome.held < most_held + 0.5 && outcome.peak < highest + 0.5,
           fmt::format("segments of {} hold {:.0f} activations after forward and {:.0f} at the "
                       "peak; {} and {} are enough",
                       text(lengths), outcome.held, outcome.peak, most_held, highest));
  }
}

void check_plan() {
  struct Case {
    int depth;
    int kept;
    int lowest_peak;  // found by trying every plan
  };
  const std::vector<Case> cases{{1, 1, 2},   {2, 1, 3},   {3, 1, 3},   {7, 1, 5},
                                {10, 1, 5},  {11, 1, 6},  {36, 1, 9},  {37, 1, 10},
                                {64, 1, 12}, {97, 1, 15}, {1, 5, 6},   {5, 9, 14},
                                {13, 2, 9},  {24, 3, 14}, {50, 4, 22}, {97, 12, 55}};
  for (const auto& [depth, kept, lowest_peak] : cases) {
    const Lengths lengths = plan(depth, kept);
    const std::string call = fmt::format("plan({}, {}) gives {}", depth, kept, text(lengths));
    expect(std::accumulate(lengths.begin(), lengths.end(), 0) == depth &&
               std::ranges::min(lengths) > 0,
           call + ", but the lengths should be positive and add up to the depth");
    expect(peak_of(lengths, kept) == lowest_peak,
           fmt::format("{}, whose peak is {}; it can be {}", call, peak_of(lengths, kept),
                       lowest_peak));
  }
}

Tensor add_noise(const Tensor& x) { return x + sg::rand(x.shape()); }

/// What two training steps draw, in two segments and between all their calls. It calls the
/// segments as forward and backward do.
Tensors draws_of_training(std::uint64_t seed) {
  sg::manual_seed(seed);
  const Tensor zero = sg::zeros({16});
  Tensors draws;
  for (int step = 0; step < 2; ++step) {
    std::vector<std::pair<Function, Tensor>> segments;
    for (int i = 0; i < 2; ++i) {
      Function passing = add_noise;
      const Function segment = repeatable(passing);
      passing = nullptr;
      segments.emplace_back(segment, segment(zero));
      draws.push_back(segments.back().second);
      draws.push_back(add_noise(zero));
    }
    for (const int i : {1, 0, 0}) {
      expect_close(segments[i].first(zero + 1), segments[i].second + 1, "a repeated call's noise");
      draws.push_back(add_noise(zero));
    }
  }
  const Function first = repeatable(add_noise);
  const Function second = repeatable(add_noise);
  draws.push_back(first(zero));
  draws.push_back(second(zero));
  return draws;
}

void check_random() {
  Tensors draws = draws_of_training(1);
  expect(sg::allclose(sg::cat(draws_of_training(1)), sg::cat(draws)),
         "after the same manual_seed, a second run drew other numbers");
  for (const Tensor& draw : draws_of_training(2)) draws.push_back(draw);
  for (std::size_t i = 0; i < draws.size(); ++i)
    for (std::size_t j = 0; j < i; ++j)
      expect(!sg::allclose(draws[i], draws[j]),
             "the same numbers came twice: in two segments, after two calls, or from two seeds");
}

void measure() {
  constexpr int depth = 64;
  fmt::print("{} layers; the peak is in activations\n{:36} peak  layers run\n", depth, "segments");
  const auto show = [](const std::string& name, const Forward& forward) {
    const Outcome outcome = run(forward, depth, false);
    fmt::print("{:36}{:5.0f}{:12}\n", name, outcome.peak, outcome.runs);
  };
  show("none", plainly);
  for (int length = 1; length <= depth; length *= 2)
    show(fmt::format("{} of {}", depth / length, length),
         in_segments(Lengths(depth / length, length)));
  show("your plan, " + text(plan(depth, 1)), in_segments(plan(depth, 1)));

  // For x = 1 the right gradient of dropout equals its result.
  fmt::print("\nWrong elements in the gradient of a recomputed dropout of 0.5\n");
  sg::manual_seed(0);
  const Function dropout = [](const Tensor& x) { return sg::dropout(x, 0.5); };
  for (const bool repeats : {false, true}) {
    const Tensor x = sg::ones({10000}).requires_grad_();
    const Tensor y = recompute({repeats ? repeatable(dropout) : dropout, {}}, x);
    y.sum().backward();
    fmt::print("{:12}{:5.1f}%\n", repeats ? "repeatable" : "as it is",
               sg::sum(x.grad() != y).item() / 100);
  }
}

}  // namespace

int main(int argc, char** argv) {
  return run_lesson(argc, argv,
                    {{"recompute", check_recompute},
                     {"segments", check_segments},
                     {"plan", check_plan},
                     {"random", check_random}},
                    measure);
}
