#include "grading/checks.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "same_bits.h"

namespace {

using namespace course;
using Floats = std::vector<float>;

/// Values of both signs with all 24 bits in use, whose sizes spread over `octaves` powers of two.
/// Nearly every addition of two of them rounds, so a sum in another order gives other bits.
Floats awkward(std::int64_t count, int seed, int octaves = 8) {
  Floats values(count);
  std::uint64_t state = 0x9E3779B97F4A7C15U * (seed + 1);
  for (float& value : values) {
    state = state * 6364136223846793005U + 1442695040888963407U;
    const auto digits = static_cast<float>(state >> 40U | 1U << 23U);
    const int exponent = static_cast<int>((state >> 24U & 0x7FFFU) % octaves) - octaves / 2 - 23;
    value = std::ldexp((state >> 39U & 1U) != 0 ? -digits : digits, exponent);
  }
  return values;
}

/// Unlike ==, this tells -0 from +0.
bool same_bits(float a, float b) { return a == b && std::signbit(a) == std::signbit(b); }

void check_regroup() {
  constexpr float big = 1 << 24;  // the first float to which adding 1 does nothing
  const auto expect_sum = [](const Floats& terms, int ranks, float expected) {
    const float sum = sum_by_ranks(terms, ranks);
    expect(sum == expected, fmt::format("{} terms on {} ranks give {}, and should give {}",
                                        terms.size(), ranks, sum, expected));
  };
  expect_sum({}, 2, 0);
  expect_sum({big, 1, -big, 1}, 1, 1);
  expect_sum({big, 1, -big, 1}, 2, 2);
  for (const int ranks : {1, 2, 3, 5, 8})
    for (const int count : {3, 41}) {
      // Each element is one sum, which real ranks compute here. Their all-reduce adds in rank
      // order.
      constexpr std::int64_t sums = 20;
      const Tensor terms = sg::from_data(awkward(count * sums, ranks), {count, sums});
      on_ranks(ranks, [&](ProcessGroup& world) {
        const Tensor expected = sg::zeros({sums});
        for (int c = world.rank(); c < count; c += ranks) expected += terms[c];
        world.all_reduce(expected);
        for (std::int64_t i = world.rank(); i < sums; i += ranks)
          expect_sum(terms.select(1, i).to_vector<float>(), ranks, expected[i].item<float>());
      });
    }
}

struct Gradients {
  Gradients(int count, std::int64_t length) : sum(sg::zeros({length})) {
    for (int c = 0; c < count; ++c) {
      Floats values = awkward(length, c);
      if (length > 1) values[1] = -0.0F;
      sum += each.emplace_back(sg::from_data(values));
    }
  }

  Tensors each;
  Tensor sum;  // on one rank, in order
};

struct Cost {
  std::int64_t floats_sent;
  std::int64_t floats_held;
};

/// Checks the bits of the sum, and returns what it cost this rank.
Cost run(const Gradients& gradients, const ProcessGroup& world) {
  const int count = static_cast<int>(gradients.each.size());
  const std::int64_t length = gradients.sum.numel();
  const std::string what =
      fmt::format("the sum of {} gradients of {} floats on {} ranks", count, length, world.size());
  std::vector<int> calls(count);
  Tensor latest;
  int latest_microbatch = 0;
  const auto expect_unchanged = [&] {
    expect(!latest.defined() ||
               std::memcmp(latest.data_ptr(), gradients.each[latest_microbatch].data_ptr(),
                           4 * length) == 0,
           what + " changed a tensor that gradient_of had returned");
    latest = Tensor();
  };
  const GradientOf gradient_of = [&](int c) {
    expect(c >= 0 && c < count && c % world.size() == world.rank() && calls[c]++ == 0,
           fmt::format("for {}, rank {} asked for microbatch {}, which is not its own or which it "
                       "had already",
                       what, world.rank(), c));
    expect_unchanged();
    latest_microbatch = c;
    return latest = gradients.each[c].clone();
  };

  const sg::dist::CommStats before = world.stats();
  Tensor sum;
  const std::int64_t held =
      extra_bytes_held([&] { sum = ordered_sum(count, length, gradient_of, world); });
  const Cost cost{.floats_sent = (world.stats().bytes_sent - before.bytes_sent) / 4,
                  .floats_held = held / 4};
  expect(world.stats().all_reduces == before.all_reduces,
         "ordered_sum used an all-reduce, whose order of adding is up to the network");
  expect_unchanged();
  expect_close(sum, gradients.sum, what);
  const Floats yours = sum.to_vector<float>();
  const Floats expected = gradients.sum.to_vector<float>();
  if (const auto [a, b] = std::ranges::mismatch(yours, expected, same_bits); a != yours.end())
    throw sg::Error(fmt::format("{} is close but has other bits: element {} is {}, and not {}",
                                what, a - yours.begin(), *a, *b));
  return cost;
}

void check_ordered() {
  for (const std::int64_t length : {1, 6, 301}) {
    const std::vector<Gradients> cases{{1, length}, {3, length}, {7, length}, {10, length}};
    for (const int ranks : {1, 2, 3, 5, 8})
      on_ranks(ranks, [&](ProcessGroup& world) {
        for (const Gradients& gradients : cases) run(gradients, world);
      });
  }
}

void check_ordered_cost() {
  constexpr std::int64_t length = 3001;
  for (const int count : {3, 61}) {
    const Gradients gradients(count, length);
    for (const int ranks : {1, 2, 3, 8})
      on_ranks(ranks, [&](ProcessGroup& world) {
        const Cost cost = run(gradients, world);
        const std::int64_t part = (length + ranks - 1) / ranks;
        const int rounds = (count + ranks - 1) / ranks;
        const std::int64_t enough = (rounds + 1) * (ranks - 1) * part;
        const std::string what = fmt::format("for {} gradients of {} floats on {} ranks, this one",
                                             count, length, ranks);
        expect(cost.floats_sent <= enough,
               fmt::format("{} sent {} floats; {} are enough", what, cost.floats_sent, enough));
        // The allocator rounds each tensor's size up a little.
        expect(cost.floats_held <= 6 * (length + 256),
               fmt::format("{} held {:.1f} gradients at once; 6 are enough", what,
                           1.0 * cost.floats_held / length));
      });
  }
}

Bins bins_of(const Floats& values) {
  Bins bins{};
  for (const float value : values) add(bins, value);
  return bins;
}

/// Small values, whose sum a double holds exactly, among huge ones that cancel in pairs.
struct Haystack {
  Haystack() : values(awkward(3000, 1, 200)) {
    const Floats small = awkward(1001, 2);
    sum = std::accumulate(small.begin(), small.end(), 0.0);
    values.insert(values.end(), small.begin(), small.end());
    for (const float value : awkward(3000, 1, 200)) values.push_back(-value);
  }

  Floats values;
  double sum = 0;
};

void check_bins() {
  struct Example {
    float value;
    int bin;
    std::int64_t units;
  };
  for (const auto& [value, bin, units] :
       {Example{1, 127, 0x800000}, Example{-0.75F, 126, -0xC00000}, Example{0, 0, 0},
        Example{-0.0F, 0, 0}, Example{0x1.fffffep127F, 254, 0xFFFFFF},
        Example{0x1p-126F, 1, 0x800000}, Example{-0x3p-149F, 0, -3}}) {
    Bins expected{};
    expected[bin] = units;
    const Bins bins = bins_of({value});
    expect(bins == expected,
           fmt::format("adding {} should put {} into bin {} and nothing elsewhere; that bin has {}",
                       value, units, bin, bins[bin]));
    expect(total(bins) == value, fmt::format("the total of {} alone is {}", value, total(bins)));
  }
  const Floats many(1001, 0x1.fffffep0F);
  expect(total(bins_of(many)) == 1001.0 * many[0],
         "the total of 1001 equal floats is not exact, though a double can hold it");

  Haystack haystack;
  for (const char* order : {"as they come", "sorted"}) {
    const double sum = total(bins_of(haystack.values));
    expect(sum == haystack.sum,
           fmt::format("small values among huge ones that cancel, added {}, give {} and not {}",
                       order, sum, haystack.sum));
    std::ranges::sort(haystack.values);
  }
}

/// Shares grow with the rank, and of three or more ranks the first has none.
std::span<const float> share_of(const Floats& values, const ProcessGroup& world) {
  const auto start = [&](std::size_t rank) {
    const std::size_t ranks = world.size();
    return ranks > 2 && rank == 1 ? 0 : values.size() * rank * rank / (ranks * ranks);
  };
  return std::span(values).first(start(world.rank() + 1)).subspan(start(world.rank()));
}

void check_any_cut() {
  const Haystack haystack;
  std::vector<std::pair<Floats, double>> cases{{haystack.values, haystack.sum}};
  for (const int seed : {3, 4, 5}) {
    const Floats values = awkward(2000, seed, 60);
    cases.emplace_back(values, total(bins_of(values)));
  }
  // With one sign and one exponent, even one rank's share overflows a bin of 32 bits.
  for (const float sign : {1.0F, -1.0F}) {
    Floats values = awkward(5000, 6, 1);
    for (float& value : values) value = std::copysign(value, sign);
    cases.emplace_back(values, std::accumulate(values.begin(), values.end(), 0.0));
  }
  for (const int ranks : {1, 2, 3, 5, 8})
    on_ranks(ranks, [&](ProcessGroup& world) {
      for (const auto& [values, expected] : cases) {
        const std::int64_t before = world.stats().bytes_sent;
        const double sum = sum_of_all(share_of(values, world), world);
        expect(sum == expected, fmt::format("{} values on {} ranks give {}, and should give {}",
                                            values.size(), ranks, sum, expected));
        const std::int64_t sent = world.stats().bytes_sent - before;
        expect(
            sent <= ranks * std::int64_t{sizeof(Bins)},
            fmt::format("on {} ranks this one sent {} bytes; a set of bins for each rank is enough",
                        ranks, sent));
      }
    });
}

void measure() {
  constexpr int count = 24;
  constexpr std::int64_t length = 2400;
  const Gradients gradients(count, length);
  const Floats by_element = sg::stack(gradients.each, 1).to_vector<float>();
  const Floats on_one = gradients.sum.to_vector<float>();
  fmt::print("The sum of {} gradients: elements that differ from one rank's, and gradients sent\n",
             count);
  fmt::print("           all-reduce      ordered_sum\n");
  fmt::print("ranks    differ  sent     differ  sent\n");
  for (const int ranks : {1, 2, 3, 4, 8, 12, 24})
    on_ranks(ranks, [&](ProcessGroup& world) {
      world.all_reduce(sg::zeros({length}));
      const std::int64_t plain_bytes = world.stats().bytes_sent;
      const Tensor sum =
          ordered_sum(count, length, [&](int c) { return gradients.each[c]; }, world);
      if (world.rank() != 0) return;
      int differing = 0;
      for (std::int64_t i = 0; i < length; ++i)
        differing +=
            sum_by_ranks(std::span(by_element).subspan(i * count, count), ranks) != on_one[i];
      fmt::print("{:5}{:9.0f}%{:6.2f}{:10.0f}%{:6.2f}\n", ranks, 100.0 * differing / length,
                 plain_bytes / (4.0 * length),
                 100 * (sum != gradients.sum).to(sg::float32).mean().item(),
                 (world.stats().bytes_sent - plain_bytes) / (4.0 * length));
    });
}

}  // namespace

int main(int argc, char** argv) {
  return run_lesson(argc, argv,
                    {{"regroup", check_regroup},
                     {"ordered", check_ordered},
                     {"ordered_cost", check_ordered_cost},
                     {"bins", check_bins},
                     {"any_cut", check_any_cut}},
                    measure);
}
