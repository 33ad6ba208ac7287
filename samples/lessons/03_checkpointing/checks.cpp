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
        throw sg::Error(
            "backward used the caller's segment, which may be gone; capture it by value");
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

/// The weight's gradient, when a hook gives back `factor` times what was saved.
Tensor gradient_with_hook(double factor) {
  int runs = 0;
  const Segment layer = make_layers(1, runs)[0];
  const Tensor x = pattern({3, width});
  Tensor result;
  {
    const sg::SavedTensorHooks hooks([factor](const Tensor& saved) {
      return [factor, kept = saved.detach()] { return kept * factor; };
    });
    result = recompute(layer, x);
  }
  result.sum().backward();
  return layer.parameters[0].grad();
}

void check_recompute() {
  // This comes first, since here a segment that was captured by reference still exists.
  compare([](const Layers& layers, const Tensor& x) { return recompute(layers[0], x); }, plainly, 1,
          true);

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

  expect(!sg::allclose(gradient_with_hook(1), gradient_with_hook(0.5)),
         "a hook changed the saved x, and the gradients stayed the same; keep x with op.save, and "
         "read it from back.saved(0)");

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

/// Puts a layer without parameters before and after each layer.
Forward padded(const Forward& forward) {
  return [forward](const Layers& layers, const Tensor& x) {
    const Segment bare{[](const Tensor& h) { return sg::sin(h); }, {}};
    Layers all;
    for (const Segment& layer : layers) all.insert(all.end(), {bare, layer, bare});
    return forward(all, x);
  };
}

void check_segments() {
  for (const Lengths& lengths :
       {Lengths{1}, Lengths{1, 2, 5}, Lengths{5, 1}, Lengths{8, 7, 6, 5, 4, 3, 2, 2}}) {
    const int depth = std::accumulate(lengths.begin(), lengths.end(), 0);
    const Outcome outcome = compare(in_segments(lengths), plainly, depth, depth % 2 == 0);
    const int most_held = static_cast<int>(lengths.size()) + 1;
    const int highest = peak_of(lengths, 1) + 8;
    expect(outcome.held < most_held + 0.5 && outcome.peak < highest + 0.5,
           fmt::format("segments of {} hold {:.0f} activations after forward and {:.0f} at the "
                       "peak; {} and {} are enough",
                       text(lengths), outcome.held, outcome.peak, most_held, highest));
  }
  fmt::print(
      "Trying an x that needs no gradient, and segments that start or end without parameters.\n");
  for (const Lengths& lengths : {Lengths{3, 3}, Lengths{1, 2, 3}})
    compare(padded(in_segments(lengths)), padded(plainly), 2, false);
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

/// The generator must not stand at the same place after every call. If it does, this finds out why.
void check_generator_after_calls() {
  const Tensor zero = sg::zeros({16});
  bool draws_twice = false;
  const Function segment = repeatable([&draws_twice](const Tensor& x) {
    if (draws_twice) add_noise(x);
    return add_noise(x);
  });
  segment(zero);
  const Tensor after = add_noise(zero);
  segment(zero);
  if (!sg::allclose(add_noise(zero), after)) return;

  const std::string fault = "the same numbers came after two calls of one segment: ";
  draws_twice = true;
  expect(!sg::allclose(segment(zero), after),
         fault + "the generator goes on from where the segment's run left it");
  expect(!sg::allclose(add_noise(zero), after),
         fault + "every call leaves the generator at the same seed, and needs a new one");
  throw sg::Error(
      fault +
      "the seed for afterwards comes from the segment's own numbers; draw it before the run");
}

struct Draw {
  Tensor numbers;
  std::string place;
};

/// What two training steps draw, in two segments and between all their calls. It calls the
/// segments as forward and backward do.
std::vector<Draw> draws_of_training(std::uint64_t seed) {
  sg::manual_seed(seed);
  const Tensor zero = sg::zeros({16});
  std::vector<Draw> draws;
  const auto note = [&](const Tensor& numbers, const std::string& place) {
    draws.push_back({numbers, fmt::format("{} (from manual_seed({}))", place, seed)});
  };
  for (int step = 1; step <= 2; ++step) {
    std::vector<std::pair<Function, Tensor>> segments;
    for (int i = 0; i < 2; ++i) {
      Function passing = add_noise;
      const Function segment = repeatable(passing);
      passing = nullptr;
      segments.emplace_back(segment, segment(zero));
      note(segments.back().second, fmt::format("in segment {} of step {}", i + 1, step));
      note(add_noise(zero),
           fmt::format("after the first call of segment {} of step {}", i + 1, step));
    }
    for (const int i : {1, 0, 0}) {
      expect_close(segments[i].first(zero + 1), segments[i].second + 1, "a repeated call's noise");
      note(add_noise(zero),
           fmt::format("after a repeated call of segment {} of step {}", i + 1, step));
    }
  }
  const Function first = repeatable(add_noise);
  const Function second = repeatable(add_noise);
  note(first(zero), "in the first of two segments that were made before either ran");
  note(second(zero), "in the second of two segments that were made before either ran");
  return draws;
}

void check_random() {
  std::vector<Draw> draws = draws_of_training(1);
  const std::vector<Draw> again = draws_of_training(1);
  for (std::size_t i = 0; i < draws.size(); ++i)
    expect(sg::allclose(again[i].numbers, draws[i].numbers),
           "a second run from the same seed drew other numbers " + draws[i].place);
  check_generator_after_calls();
  for (const Draw& draw : draws_of_training(2)) draws.push_back(draw);
  for (std::size_t i = 0; i < draws.size(); ++i)
    for (std::size_t j = 0; j < i; ++j)
      expect(!sg::allclose(draws[i].numbers, draws[j].numbers),
             fmt::format("the same numbers came {}\nand {}", draws[j].place, draws[i].place));
}

void measure() {
  constexpr int depth = 64;
  fmt::print("{} layers; the peak is in activations\n{:36}formula  peak  layers run\n", depth,
             "segments");
  const auto show = [](const std::string& name, int formula, const Forward& forward) {
    const Outcome outcome = run(forward, depth, false);
    fmt::print("{:36}{:7}{:6.0f}{:12}\n", name, formula, outcome.peak, outcome.runs);
  };
  show("none", depth, plainly);
  for (int length = 1; length <= depth; length *= 2) {
    const Lengths equal(depth / length, length);
    show(fmt::format("{} of {}", equal.size(), length), peak_of(equal, 1), in_segments(equal));
  }
  const Lengths planned = plan(depth, 1);
  show("your plan, " + text(planned), peak_of(planned, 1), in_segments(planned));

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
