#include "shardgrad/core/half.h"

#include <gtest/gtest.h>

#include <cmath>

namespace {

using shardgrad::detail::BFloat16;
using shardgrad::detail::Float16;

/// A 16-bit format by its definition, in doubles and without bit tricks.
template <class Type, int fraction_bits>
struct Model {
  using Tested = Type;
  static constexpr unsigned sign = 0x8000;
  static constexpr unsigned infinity = sign - (1U << fraction_bits);

  /// Gives infinity's code the next value in line, to which numbers that overflow round.
  static double magnitude(unsigned code) {
    const int bias = (1 << (14 - fraction_bits)) - 1;
    const int exponent = static_cast<int>(code >> fraction_bits);
    const double fraction = std::ldexp(code % (1U << fraction_bits), -fraction_bits);
    return exponent == 0 ? std::ldexp(fraction, 1 - bias)
                         : std::ldexp(1 + fraction, exponent - bias);
  }
};

template <class Format>
class Half : public testing::Test {};
using Formats = testing::Types<Model<Float16, 10>, Model<BFloat16, 7>>;
struct FormatNames {
  template <class Format>
  static std::string GetName(int /*index*/) {
    return to_string(Format::Tested::dtype);
  }
};
TYPED_TEST_SUITE(Half, Formats, FormatNames);

TYPED_TEST(Half, EveryFiniteCodeDecodesExactlyAndEncodesBack) {
  using Tested = typename TypeParam::Tested;
  for (unsigned code = 0; code < TypeParam::infinity; ++code) {
    const auto value = static_cast<float>(TypeParam::magnitude(code));
    ASSERT_EQ(Tested::decode(code), value) << code;
    ASSERT_EQ(Tested::decode(code | TypeParam::sign), -value) << code;
    ASSERT_EQ(Tested::encode(value), code);
    ASSERT_EQ(Tested::encode(-value), code | TypeParam::sign);
  }
  EXPECT_TRUE(std::signbit(Tested::decode(TypeParam::sign)));
}

TYPED_TEST(Half, EveryMidpointRoundsToEvenAndItsNeighboursToNearest) {
  using Tested = typename TypeParam::Tested;
  for (unsigned code = 0; code < TypeParam::infinity; ++code) {
    const auto middle =
        static_cast<float>((TypeParam::magnitude(code) + TypeParam::magnitude(code + 1)) / 2);
    ASSERT_EQ(Tested::encode(middle), code + code % 2);
    ASSERT_EQ(Tested::encode(-middle), (code + code % 2) | TypeParam::sign);
    ASSERT_EQ(Tested::encode(std::nextafter(middle, 0.0F)), code);
    ASSERT_EQ(Tested::encode(std::nextafter(middle, INFINITY)), code + 1);
  }
}

TYPED_TEST(Half, KeepsInfinityAndEveryNaN) {
  using Tested = typename TypeParam::Tested;
  EXPECT_EQ(Tested::decode(TypeParam::infinity), INFINITY);
  EXPECT_EQ(Tested::encode(-INFINITY), TypeParam::infinity | TypeParam::sign);
  EXPECT_EQ(Tested::encode(std::numeric_limits<float>::max()), TypeParam::infinity);
  for (unsigned code = TypeParam::infinity + 1; code < TypeParam::sign; ++code)
    ASSERT_TRUE(std::isnan(Tested::decode(code))) << code;
  // Cutting off or rounding these payloads would give infinity or zero.
  for (const std::uint32_t bits : {0x7F800001U, 0x7FFFFFFFU, 0xFFFFFFFFU})
    EXPECT_TRUE(std::isnan(Tested::decode(Tested::encode(std::bit_cast<float>(bits))))) << bits;
}

}  // namespace
