#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <span>

#include "shardgrad/core/portable.h"

// A sum of squares that no order of the additions changes. Each term is a whole number times a
// power of two. A bin for each power adds up those whole numbers, which never rounds.
namespace shardgrad::kernels {

struct SquareBins {
  static constexpr int count = 2048;  // the exponents of a double
  /// The squares of this many neighbours make one term, so arrays may be cut only at multiples.
  static constexpr int group = 8;
  /// Of a term's 53 bits. The rest of a bin's 63 are room for 2^39 terms.
  static constexpr int kept_bits = 24;

  struct Term {
    int bin;
    std::uint64_t units;
  };

  /// `value(i)` gives the group's `size` elements as doubles.
  template <class Value>
  SHARDGRAD_INLINE static Term term_of(std::int64_t size, const Value& value) {
    double sum = 0;
    for (int i = 0; i < size; ++i) sum += value(i) * value(i);
    std::uint64_t bits = 0;
    std::memcpy(&bits, &sum, sizeof bits);
    constexpr std::uint64_t leading_one = std::uint64_t{1} << 52U;
    const auto bin = static_cast<int>(bits / leading_one % count);
    constexpr std::uint64_t unit = 2 * leading_one >> unsigned{kept_bits};
    return {bin, bin == 0 ? 0 : (leading_one + bits % leading_one + unit / 2) / unit};
  }

  /// Infinity if a term was that, or NaN.
  static double total(std::span<const std::int64_t> bins) {
    constexpr int first_exponent = -1023 - (kept_bits - 1);
    double sum = 0;
    for (int bin = 0; bin < count; ++bin)
      sum += std::ldexp(static_cast<double>(bins[bin]), first_exponent + bin);
    return sum;
  }
};

}  // namespace shardgrad::kernels
