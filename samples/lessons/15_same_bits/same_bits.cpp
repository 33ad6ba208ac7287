// The handout is docs/course/15_same_bits.md, and same_bits.h says what each function must do.

#include "same_bits.h"

#include <algorithm>
#include <bit>
#include <cmath>

float sum_by_ranks(std::span<const float> terms, int ranks) {
  // BEGIN SOLUTION
  std::vector<float> partial_sums(ranks);
  for (std::size_t c = 0; c < terms.size(); ++c) partial_sums[c % ranks] += terms[c];
  float sum = 0;
  for (const float partial : partial_sums) sum += partial;
  return sum;
  // END SOLUTION
}

Tensor ordered_sum(int microbatches, std::int64_t length, const GradientOf& gradient_of,
                   const ProcessGroup& world) {
  // BEGIN SOLUTION
  const int ranks = world.size();
  const std::int64_t part = (length + ranks - 1) / ranks;
  const Tensor outgoing = sg::zeros({ranks * part});
  const Tensor terms = sg::empty({ranks * part});
  const Tensor so_far = sg::zeros({part});
  for (int first = 0; first < microbatches; first += ranks) {
    if (const int own = first + world.rank(); own < microbatches) {
      outgoing.slice(0, 0, length).copy_(gradient_of(own));
    } else {
      outgoing.zero_();  // a sum that starts at +0 is never -0, so zeros change no bit of it
    }
    world.all_to_all(terms, outgoing);
    for (const Tensor& term : terms.split(part)) so_far += term;
  }
  world.all_gather(terms, so_far);
  return terms.slice(0, 0, length);
  // END SOLUTION
}

void add(Bins& bins, float value) {
  // BEGIN SOLUTION
  constexpr std::uint32_t leading_one = 1U << 23U;
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t exponent = bits / leading_one % 256;
  const std::int64_t units = bits % leading_one + (exponent == 0 ? 0 : leading_one);
  bins[exponent] += std::signbit(value) ? -units : units;
  // END SOLUTION
}

double total(const Bins& bins) {
  // BEGIN SOLUTION
  double sum = 0;
  for (int bin = 0; bin < std::ssize(bins); ++bin)
    sum += std::ldexp(static_cast<double>(bins[bin]), std::max(bin, 1) - 150);
  return sum;
  // END SOLUTION
}

double sum_of_all(std::span<const float> own, const ProcessGroup& world) {
  // BEGIN SOLUTION
  Bins bins{};
  for (const float value : own) add(bins, value);
  const Tensor counts = sg::from_data(bins);
  world.all_reduce(counts);
  std::ranges::copy(counts.to_vector<std::int64_t>(), bins.begin());
  return total(bins);
  // END SOLUTION
}
