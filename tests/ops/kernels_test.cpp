// The plain kernels against C++ loops and the C library, on inputs too large for the op table.

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>
#include <numeric>

#include "ops/devices.h"
#include "ops/threads.h"
#include "support/checks.h"

namespace {

using sg::Tensor;
using support::identical;
using Integers = std::vector<std::int64_t>;

void on_every_device_and_thread_count(const std::function<void(sg::Device)>& body) {
  for (const sg::Device device : op_tests::devices()) {
    for (const int count : {1, 2}) {
      SCOPED_TRACE(testing::Message() << device << " with " << count << " threads");
      const op_tests::Threads threads(count);
      sg::manual_seed(0);
      body(device);
    }
  }
}

TEST(Large, sum_matches_a_loop) {
  on_every_device_and_thread_count([](sg::Device device) {
    for (const sg::Shape& shape :
         {sg::Shape{1, 70001, 1}, {3, 2049, 1}, {2, 129, 2051}, {1, 16500, 3}}) {
      const Tensor x = sg::randint(-9, 10, shape, {.device = device});
      const Integers terms = x.to_vector<std::int64_t>();
      Integers totals(shape[0] * shape[2]);
      const std::int64_t inner = shape[2];
      const std::int64_t slab = shape[1] * inner;
      for (std::int64_t i = 0; i < std::ssize(terms); ++i)
        totals[i / slab * inner + i % inner] += terms[i];
      const Tensor expected = sg::from_data(totals, {shape[0], inner});
      for (const sg::DType dtype : {sg::int64, sg::bfloat16, sg::float32, sg::float64})
        EXPECT_TRUE(identical(x.to(dtype).sum(1), expected.to(dtype))) << shape;
    }
  });
}

TEST(Large, sum_of_millions_keeps_its_precision) {
  on_every_device_and_thread_count([](sg::Device device) {
    const Tensor tenths = sg::full({1 << 21, 2}, 0.1, {.device = device});
    EXPECT_NEAR(tenths.sum().item() / (1 << 22), 0.1, 1e-6);
    EXPECT_NEAR(tenths.sum(0)[1].item() / (1 << 21), 0.1, 1e-6);
    EXPECT_EQ(sg::full({100000}, 100, {.dtype = sg::float16, .device = device}).mean().item(), 100);
  });
}

TEST(Large, where_broadcasts_across_blocks) {
  on_every_device_and_thread_count([](sg::Device device) {
    constexpr std::int64_t rows = 37;
    constexpr std::int64_t columns = 1031;
    const Tensor a = sg::arange(rows * columns, {.device = device}).view({columns, rows});
    const Tensor b = sg::arange(rows, {.dtype = sg::float32, .device = device}).unsqueeze(1);
    const Tensor keep = sg::arange(columns, {.device = device}) > 500;
    std::vector<float> expected;
    for (std::int64_t i = 0; i < rows; ++i) {
      for (std::int64_t j = 0; j < columns; ++j)
        expected.push_back(static_cast<float>(j > 500 ? j * rows + i : i));
    }
    EXPECT_TRUE(
        identical(sg::where(keep, a.transpose(0, 1), b), sg::from_data(expected, {rows, columns})));
  });
}

TEST(Large, embedding_adds_the_gradients_of_repeated_rows) {
  on_every_device_and_thread_count([](sg::Device device) {
    const Tensor tokens = sg::randint(0, 11, {300}, {.device = device});
    const Tensor weight = sg::randn({11, 530}, {.device = device, .requires_grad = true});
    const Tensor grad = sg::randint(-9, 10, {300, 530}, {.dtype = sg::float32, .device = device});
    const Tensor one_hot =
        (tokens.unsqueeze(1) == sg::arange(11, {.device = device})).to(sg::float32);
    const Tensor rows = sg::embedding(tokens, weight);
    rows.backward(grad);
    EXPECT_TRUE(identical(rows, sg::matmul(one_hot, weight)));
    EXPECT_TRUE(identical(weight.grad(), sg::matmul(one_hot.transpose(0, 1), grad)));
  });
}

TEST(Large, embedding_sums_a_16_bit_gradient_in_float32) {
  on_every_device_and_thread_count([](sg::Device device) {
    const Tensor weight =
        sg::zeros({2, 3}, {.dtype = sg::bfloat16, .device = device, .requires_grad = true});
    sg::embedding(sg::full({1024}, 1, {.device = device}), weight).sum().backward();
    EXPECT_EQ(weight.grad()[1][0].item(), 1024);  // adding ones in bfloat16 stalls at 256
  });
}

TEST(Large, topk_and_argmax_match_a_sort_that_keeps_ties_in_order) {
  on_every_device_and_thread_count([](sg::Device device) {
    const Tensor x = sg::randint(0, 500, {9, 2100}, {.dtype = sg::float32, .device = device});
    const Tensor best = sg::topk(x, 20).indices;
    const Tensor first = sg::argmax(x, 1);
    for (std::int64_t row = 0; row < x.size(0); ++row) {
      const std::vector<float> values = x[row].to_vector<float>();
      Integers order(values.size());
      std::iota(order.begin(), order.end(), 0);
      std::ranges::sort(order, {}, [&](std::int64_t i) { return std::pair(-values[i], i); });
      order.resize(20);
      EXPECT_EQ(best[row].to_vector<std::int64_t>(), order);
      EXPECT_EQ(first[row].item<std::int64_t>(), order[0]);
    }
  });
}

/// Floats of both signs and every exponent, and the special ones.
std::vector<float> float_samples() {
  std::vector<float> samples{0.0F, -0.0F, 1.0F, INFINITY, -INFINITY, NAN, 88.72F, 88.73F, -85.9F};
  for (std::uint64_t bits = 1; bits < (1ULL << 32); bits += 20011)
    samples.push_back(std::bit_cast<float>(static_cast<std::uint32_t>(bits)));
  return samples;
}

void expect_accurate(Tensor (*op)(const Tensor&), double (*exact)(double), double units,
                     double absolute = 0) {
  const std::vector<float> samples = float_samples();
  for (const sg::Device device : op_tests::devices()) {
    const auto results = op(sg::from_data(samples, {-1}, {.device = device})).to_vector<float>();
    for (std::size_t i = 0; i < samples.size(); ++i) {
      const double wanted = exact(samples[i]);
      const double bound = units * 0x1p-23 * std::abs(wanted) + absolute;
      const bool fits = std::isfinite(static_cast<float>(wanted));
      const bool right = fits ? std::abs(results[i] - wanted) <= bound
                              : results[i] == static_cast<float>(wanted) ||
                                    (std::isnan(wanted) && std::isnan(results[i]));
      ASSERT_TRUE(right) << "at " << samples[i] << ": " << results[i] << ", expected " << wanted;
    }
  }
}

constexpr double flushed = 0x1p-124;  // smaller exponentials become 0

TEST(Accuracy, exp) {
  expect_accurate(sg::exp, [](double x) { return std::exp(x); }, 2, flushed);
}
TEST(Accuracy, log) {
  expect_accurate(sg::log, [](double x) { return std::log(x); }, 3);
}
TEST(Accuracy, tanh) {
  expect_accurate(sg::tanh, [](double x) { return std::tanh(x); }, 6);
}
TEST(Accuracy, sigmoid) {
  expect_accurate(sg::sigmoid, [](double x) { return 1 / (1 + std::exp(-x)); }, 3, flushed);
}
TEST(Accuracy, gelu) {
  expect_accurate([](const Tensor& x) { return sg::gelu(x); },
                  [](double x) { return x * (std::erfc(-x / std::numbers::sqrt2) / 2); }, 3, 3e-7);
}

}  // namespace
