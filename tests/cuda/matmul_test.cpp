#include <cstdlib>
#include <optional>

#include "cuda_sim/control.h"
#include "shardgrad/autograd/tensor_impl.h"
#include "shardgrad/kernels/cuda/plan_cache.h"
#include "shardgrad/kernels/launch.h"
#include "support/checks.h"

namespace cuda_sim {
// Null in the program that runs on a real card.
[[gnu::weak]] Counters counters();  // NOLINT(readability-redundant-declaration)
}  // namespace cuda_sim

namespace {

namespace kernels = sg::kernels;
using kernels::Array;
using kernels::Epilogue;

constexpr sg::Device card = sg::cuda::device();
constexpr std::array floating{sg::float64, sg::float32, sg::bfloat16, sg::float16};

enum class Order : std::uint8_t { rows, columns, spaced_rows, spaced_columns, scattered, repeated };
constexpr std::array orders{Order::rows,           Order::columns,   Order::spaced_rows,
                            Order::spaced_columns, Order::scattered, Order::repeated};

struct Product {
  sg::DType dtype = sg::bfloat16;
  std::optional<sg::DType> out_dtype;
  std::int64_t batch = -1;  // for single matrices
  std::int64_t rows = 24;
  std::int64_t depth = 32;
  std::int64_t columns = 16;
  Order a = Order::rows;
  Order b = Order::rows;
  std::int64_t offset = 0;  // of every array in its buffer, in elements
  bool accumulate = false;
  std::optional<sg::DType> bias;
  Epilogue activation = Epilogue::identity;
  bool keeps_argument = false;
  std::optional<sg::DType> row_sums;
  bool accumulate_row_sums = false;
};

/// A product's arrays on one device, as views into buffers that are larger.
class Operands {
 public:
  Operands(const Product& product, sg::Device device) : product_(product), device_(device) {
    const sg::DType out = product.out_dtype.value_or(product.dtype);
    a_ = matrices(product.rows, product.depth, product.dtype, product.a);
    b_ = matrices(product.depth, product.columns, product.dtype, product.b);
    out_ = {matrices(product.rows, product.columns, out, Order::rows), product.accumulate};
    if (product.bias) bias_ = view({product.columns}, *product.bias);
    if (product.keeps_argument) argument_ = view(out_.array.shape(), out);
    if (product.row_sums)
      row_sums_ = {view({product.rows}, *product.row_sums), product.accumulate_row_sums};
  }

  void multiply() const {
    kernels::launch(
        device_, kernels::Matmul{a_, b_, out_, bias_, product_.activation, argument_, row_sums_});
  }
  /// Whole buffers, so that a write beside an output shows.
  const std::vector<Array>& buffers() const { return buffers_; }

 private:
  /// Small multiples of a quarter, or integers: every type holds them, and sums of their products
  /// are exact in float32 in any order.
  Array view(const sg::Shape& shape, sg::DType dtype) {
    const Array values({product_.offset + shape.numel() + 3}, sg::float64, sg::cpu);
    for (double& value : std::span(values.data<double>(), values.numel())) {
      state_ = state_ * 1664525 + 1013904223;
      value = (static_cast<int>(state_ >> 29) - 4) * (is_floating_point(dtype) ? 0.25 : 1);
    }
    buffers_.push_back(kernels::move_to(kernels::cast(values, dtype), device_));
    return buffers_.back().narrow(0, product_.offset, shape.numel()).view(shape);
  }

  Array matrices(std::int64_t rows, std::int64_t columns, sg::DType dtype, Order order) {
    const auto shape = [&](std::int64_t down, std::int64_t across) {
      return product_.batch < 0 ? sg::Shape{down, across} : sg::Shape{product_.batch, down, across};
    };
    switch (order) {
      case Order::rows:
        return view(shape(rows, columns), dtype);
      case Order::columns:
        return view(shape(columns, rows), dtype).transpose(-2, -1);
      case Order::spaced_rows:
        return view(shape(rows, columns + 3), dtype).narrow(-1, 0, columns);
      case Order::spaced_columns:
        return view(shape(columns, rows + 8), dtype).narrow(-1, 0, rows).transpose(-2, -1);
      case Order::scattered:
        return view(shape(rows, 2 * columns), dtype).narrow(-1, 0, columns, 2);
      case Order::repeated:
        break;
    }
    return view({product_.batch < 0 ? 1 : rows, columns}, dtype).expand(shape(rows, columns));
  }

  Product product_;
  sg::Device device_;
  std::uint32_t state_ = 1;
  std::vector<Array> buffers_;
  Array a_;
  Array b_;
  Array bias_;
  Array argument_;
  kernels::Sink out_;
  kernels::Sink row_sums_;
};

/// What remains is the rounding of results, and the activation.
double tolerance(sg::DType dtype) {
  if (dtype == sg::bfloat16) return 2e-2;
  if (dtype == sg::float16) return 3e-3;
  return dtype == sg::float32 ? 1e-5 : 1e-12;
}

testing::AssertionResult matches_cpu(const Product& product) {
  const Operands expected(product, sg::cpu);
  const Operands actual(product, card);
  expected.multiply();
  actual.multiply();
  for (std::size_t i = 0; i < expected.buffers().size(); ++i) {
    const Array& buffer = expected.buffers()[i];
    testing::AssertionResult same =
        support::close(sg::detail::wrap(kernels::move_to(actual.buffers()[i], sg::cpu)),
                       sg::detail::wrap(buffer), tolerance(buffer.dtype()));
    if (!same) {
      return same << fmt::format(
                 " in buffer {} of {} x [{}, {}] by [{}, {}] in {}, orders {} and {}, offset {}", i,
                 product.batch, product.rows, product.depth, product.depth, product.columns,
                 product.dtype, static_cast<int>(product.a), static_cast<int>(product.b),
                 product.offset);
    }
  }
  return testing::AssertionSuccess();
}

/// `base` with each activation and kind of bias, and with each kind of row sums.
void expect_every_epilogue_matches(const Product& base) {
  using Type = std::optional<sg::DType>;
  const sg::DType wide = sg::detail::compute_type(base.dtype);
  for (const Type bias : {Type(), Type(base.dtype), Type(wide)}) {
    Product product = base;
    product.bias = bias;
    for (const Epilogue activation : {Epilogue::identity, Epilogue::relu, Epilogue::gelu_tanh}) {
      product.activation = activation;
      EXPECT_TRUE(matches_cpu(product)) << "activation " << static_cast<int>(activation);
    }
    product.keeps_argument = true;
    EXPECT_TRUE(matches_cpu(product)) << "keeping GELU's argument";
  }
  for (const sg::DType out : {base.dtype, wide}) {
    for (const sg::DType sums : {base.dtype, wide}) {
      for (const bool accumulate : {false, true}) {
        Product product = base;
        product.out_dtype = out;
        product.row_sums = sums;
        product.accumulate = product.accumulate_row_sums = accumulate;
        EXPECT_TRUE(matches_cpu(product)) << "row sums in " << sums << " beside " << out;
      }
    }
  }
}

class CudaMatmul : public testing::Test {
 protected:
  void SetUp() override {
    if (!sg::cuda::is_available()) GTEST_SKIP() << "there is no CUDA device";
  }
  void TearDown() override { sg::cuda::set_allow_tf32(false); }
};

TEST_F(CudaMatmul, TakesEveryLayoutInEveryType) {
  for (const sg::DType dtype : {sg::float64, sg::float32, sg::bfloat16, sg::float16, sg::int64}) {
    for (const std::int64_t batch : {-1, 1, 3}) {
      for (const Order a : orders) {
        for (const Order b : orders) {
          EXPECT_TRUE(matches_cpu({.dtype = dtype,
                                   .batch = batch,
                                   .rows = 5,
                                   .depth = 7,
                                   .columns = 3,
                                   .a = a,
                                   .b = b}));
        }
      }
    }
  }
}

TEST_F(CudaMatmul, TakesSidesOfNoneAndOfOne) {
  for (const std::int64_t rows : {0, 1, 8}) {
    for (const std::int64_t depth : {0, 1, 8}) {
      for (const std::int64_t columns : {0, 1, 8}) {
        for (const Order order : {Order::rows, Order::columns, Order::spaced_columns}) {
          Product product{.rows = rows, .depth = depth, .columns = columns, .a = order, .b = order};
          Product linear = product;
          linear.bias = sg::float32;
          linear.activation = Epilogue::gelu_tanh;
          linear.keeps_argument = true;
          EXPECT_TRUE(matches_cpu(linear));
          product.row_sums = product.out_dtype = sg::float32;
          product.accumulate = true;
          EXPECT_TRUE(matches_cpu(product));
        }
      }
    }
  }
  EXPECT_TRUE(matches_cpu({.batch = 0}));
}

TEST_F(CudaMatmul, WritesAndAccumulatesInEveryType) {
  for (const sg::DType dtype : floating) {
    for (const sg::DType out : floating) {
      for (const bool accumulate : {false, true}) {
        for (const std::int64_t batch : {-1, 2}) {
          EXPECT_TRUE(matches_cpu(
              {.dtype = dtype, .out_dtype = out, .batch = batch, .accumulate = accumulate}))
              << "into " << out;
        }
      }
    }
  }
}

TEST_F(CudaMatmul, FusesOrFallsBackForEveryEpilogue) {
  for (const sg::DType dtype : floating) {
    for (const Order order : {Order::rows, Order::columns}) {
      expect_every_epilogue_matches({.dtype = dtype, .a = order, .b = Order::columns});
      expect_every_epilogue_matches({.dtype = dtype, .rows = 7, .columns = 13, .a = order});
    }
  }
}

TEST_F(CudaMatmul, DoesNotReuseAnAlignedPlanForAViewIntoAFlatBuffer) {
  for (const sg::DType dtype : {sg::float32, sg::bfloat16}) {
    for (const std::int64_t offset : {0, 8, 2, 1})
      expect_every_epilogue_matches({.dtype = dtype, .a = Order::columns, .offset = offset});
  }
}

TEST_F(CudaMatmul, PadsLargeProductsWithOddSides) {
  // The three products of a linear layer with an odd number of outputs.
  EXPECT_TRUE(matches_cpu({.rows = 257,
                           .depth = 256,
                           .columns = 259,
                           .b = Order::columns,
                           .bias = sg::float32,
                           .activation = Epilogue::gelu_tanh,
                           .keeps_argument = true}));
  EXPECT_TRUE(matches_cpu({.rows = 257, .depth = 259, .columns = 256}));
  EXPECT_TRUE(matches_cpu({.out_dtype = sg::float32,
                           .rows = 259,
                           .depth = 257,
                           .columns = 256,
                           .a = Order::columns,
                           .accumulate = true,
                           .row_sums = sg::float32}));
  EXPECT_TRUE(
      matches_cpu({.rows = 256, .depth = 256, .columns = 256, .offset = 1, .bias = sg::bfloat16}));
}

TEST_F(CudaMatmul, SplitsABatchThatNoGridHolds) {
  EXPECT_TRUE(matches_cpu({.batch = 65537, .rows = 2, .depth = 1, .columns = 2}));
}

TEST_F(CudaMatmul, MultipliesIntegersAndWraps) {
  for (const sg::DType dtype : {sg::uint8, sg::int32, sg::int64}) {
    EXPECT_TRUE(matches_cpu({.dtype = dtype, .bias = dtype, .activation = Epilogue::relu}));
    EXPECT_TRUE(matches_cpu({.dtype = dtype, .batch = 2, .accumulate = true}));
  }
  const sg::Tensor large = sg::full({2, 2}, (std::int64_t{1} << 40) + 1, {.dtype = sg::int64});
  EXPECT_TRUE(support::identical(sg::matmul(large.to(card), large.to(card)).to(sg::cpu),
                                 sg::matmul(large, large)));
}

TEST_F(CudaMatmul, RoundsToTf32OnlyWhileThatIsAllowed) {
  const sg::Tensor x = sg::full({128, 128}, 1 + 0x1p-15);
  const auto product = [&] { return sg::matmul(x.to(card), sg::ones({128, 128}).to(card)); };
  const sg::Tensor exact = x * 128;
  EXPECT_TRUE(support::identical(product().to(sg::cpu), exact));
  sg::cuda::set_allow_tf32(true);
  EXPECT_TRUE(support::identical(product().to(sg::cpu), sg::full({128, 128}, 128.0)));
  sg::cuda::set_allow_tf32(false);
  EXPECT_TRUE(support::identical(product().to(sg::cpu), exact));
}

class SimulatedMatmul : public CudaMatmul {
 protected:
  void SetUp() override {
    if (cuda_sim::counters == nullptr) GTEST_SKIP() << "only the simulator counts calls";
    CudaMatmul::SetUp();
  }
};

TEST_F(SimulatedMatmul, ALinearLayerRepeatsAsSingleCallsWithoutPlanning) {
  const Product forward{.b = Order::columns,
                        .bias = sg::bfloat16,
                        .activation = Epilogue::gelu_tanh,
                        .keeps_argument = true};
  const Product weight_grad{
      .out_dtype = sg::float32, .a = Order::columns, .accumulate = true, .row_sums = sg::float32};
  for (const Product& product : {forward, weight_grad}) {
    const Operands operands(product, card);
    operands.multiply();
    const cuda_sim::Counters before = cuda_sim::counters();
    operands.multiply();
    const cuda_sim::Counters after = cuda_sim::counters();
    EXPECT_EQ(after.matmuls, before.matmuls + 1);
    EXPECT_EQ(after.kernel_launches, before.kernel_launches);
    EXPECT_EQ(after.heuristic_queries, before.heuristic_queries);
    EXPECT_EQ(after.host_synchronizations, before.host_synchronizations);
  }
}

// Results alone would not show a wrong plan, because its refusal leads to a fallback.
TEST_F(SimulatedMatmul, EveryLayoutOfBlasIsMultipliedWhereItLies) {
  for (const std::int64_t offset : {0, 4, 1}) {
    for (const std::int64_t batch : {-1, 3}) {
      for (const Order order : std::span(orders).first<4>()) {
        const Operands operands({.batch = batch, .a = order, .b = order, .offset = offset}, card);
        const cuda_sim::Counters before = cuda_sim::counters();
        operands.multiply();
        EXPECT_EQ(cuda_sim::counters().matmuls, before.matmuls + 1);
        EXPECT_EQ(cuda_sim::counters().kernel_launches, before.kernel_launches);
      }
    }
  }
}

TEST_F(SimulatedMatmul, FallsBackWhenTheHeuristicFindsNoEpilogue) {
  const auto without_epilogues = [] {
    expect_every_epilogue_matches({.a = Order::columns});
    const Operands biased({.bias = sg::bfloat16}, card);
    const std::int64_t launches = cuda_sim::counters().kernel_launches;
    biased.multiply();
    std::_Exit(HasFailure() || cuda_sim::counters().kernel_launches == launches ? 1 : 0);
  };
  // In a fresh process, which has no plans yet.
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  setenv("CUDA_SIM_NO_EPILOGUES", "1", 1);
  EXPECT_EXIT(without_epilogues(), testing::ExitedWithCode(0), "");
  unsetenv("CUDA_SIM_NO_EPILOGUES");
}

TEST(PlanCache, ForgetsThePlanThatWasUsedLongestAgo) {
  kernels::cuda::PlanCache<char, int> cache(2);
  int made = 0;
  std::vector<int> plans;
  for (const char key : std::string_view("abacab")) {
    plans.push_back(cache.find(key, [&] { return ++made; }));
  }
  EXPECT_THAT(plans, testing::ElementsAre(1, 2, 1, 3, 1, 4));
}

}  // namespace
