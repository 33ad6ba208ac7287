#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <span>

#include "shardgrad/core/portable.h"

// A sum of squares that has the same bits in whatever order its terms are added. Floating-point
// addition rounds, so its result depends on the order; integer addition does not. So each term is
// rounded once, to a 24-bit whole number times a power of two, and the whole number is added to an
// integer bin for that power. Threads and ranks can fill and add bins in any order. At the end,
// `total` turns the bins into one double, always in the same order.
namespace shardgrad::kernels {

struct SquareBins {
  static constexpr int count = 2048;  // one bin for each exponent of a double
  /// The squares of this many neighbouring elements make one term. So the sum stays the same only
  /// if arrays are cut into shards at multiples of this.
  static constexpr int group = 8;
  /// How many of a double's 53 significant bits a term keeps. A bin has 63 bits, which leaves room
  /// for 2^39 terms.
  static constexpr int kept_bits = 24;

  /// A term's value is `units` times the power of two that belongs to `bin`.
  struct Term {
    int bin;
    std::uint64_t units;
  };

  /// The term of one group of `size` elements, which `value(i)` returns as doubles.
  template <class Value>
  SHARDGRAD_INLINE static Term term_of(std::int64_t size, const Value& value) {
    double sum = 0;
    for (int i = 0; i < size; ++i) sum += value(i) * value(i);
    std::uint64_t bits = 0;
    std::memcpy(&bits, &sum, sizeof bits);
    // A double is a sign, 11 bits of exponent and 52 bits of fraction behind an implied leading 1.
    // The exponent is the bin. The 1 and the fraction, rounded to `kept_bits`, are the units.
    constexpr std::uint64_t leading_one = std::uint64_t{1} << 52U;
    const auto bin = static_cast<int>(bits / leading_one % count);
    constexpr std::uint64_t unit = 2 * leading_one >> unsigned{kept_bits};
    return {bin, bin == 0 ? 0 : (leading_one + bits % leading_one + unit / 2) / unit};
  }

  /// The sum of all terms. It is infinity if any term was infinite or NaN.
  static double total(std::span<const std::int64_t> bins) {
    constexpr int first_exponent = -1023 - (kept_bits - 1);
    double sum = 0;
    for (int bin = 0; bin < count; ++bin)
      sum += std::ldexp(static_cast<double>(bins[bin]), first_exponent + bin);
    return sum;
  }
};

}  // namespace shardgrad::kernels
