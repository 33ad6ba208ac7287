// The GPU against the CPU where its kernels change path: at the edges of wide packs, warps, blocks,
// tiles and tables, and on views that are not aligned.

#include <cmath>

#include "shardgrad/autograd/tensor_impl.h"
#include "support/checks.h"

namespace {

namespace kernels = sg::kernels;
using sg::Tensor;
using sg::detail::Array;
using sg::detail::array_of;
using Tensors = std::vector<Tensor>;

constexpr sg::Device gpu = sg::cuda::device();

/// Normal numbers that are exact in every floating type.
Tensor noise(const sg::Shape& shape, sg::DType dtype = sg::float32) {
  return ((sg::randn(shape) * 32).to(sg::int32).to(sg::float32) / 32).to(dtype);
}

/// A contiguous copy that starts `offset` elements into its memory.
Tensor placed(const Tensor& x, sg::Device device, std::int64_t offset) {
  const Tensor memory = sg::zeros({offset + x.numel()}, {.dtype = x.dtype(), .device = device});
  return memory.slice(0, offset).view(x.shape()).copy_(x);
}

double tolerance_of(sg::DType dtype) {
  if (dtype == sg::float16) return 4e-3;
  if (dtype == sg::bfloat16) return 3e-2;
  return dtype == sg::float64 ? 1e-11 : 2e-5;
}

/// On aligned and on misaligned inputs. Results must be identical unless `rounded`.
void expect_as_on_cpu(const Tensors& inputs, const std::function<Tensors(const Tensors&)>& function,
                      bool rounded = true, support::Nan nan = support::Nan::fails) {
  const auto run = [&](sg::Device device, std::int64_t offset) {
    Tensors copies;
    for (const Tensor& input : inputs) copies.push_back(placed(input, device, offset));
    sg::manual_seed(1);
    return function(copies);
  };
  const Tensors expected = run(sg::cpu, 0);
  for (const std::int64_t offset : {0, 1}) {
    const Tensors actual = run(gpu, offset);
    for (std::size_t i = 0; i < expected.size(); ++i) {
      EXPECT_TRUE(rounded ? support::close(actual[i], expected[i], tolerance_of(actual[i].dtype()))
                          : support::identical(actual[i], expected[i], nan))
          << "result " << i << " at offset " << offset << " for " << inputs[0].dtype() << ' '
          << inputs[0].shape();
    }
  }
}

/// The result and the gradients of floating inputs, after two backward passes that accumulate.
std::function<Tensors(const Tensors&)> with_gradients(std::function<Tensor(const Tensors&)> op) {
  return [op = std::move(op)](Tensors inputs) {
    for (Tensor& x : inputs) x = x.detach().requires_grad_(is_floating_point(x.dtype()));
    Tensors results{op(inputs)};
    const Tensor grad = noise(results[0].shape(), results[0].dtype()).to(results[0].device());
    results[0].backward(grad, {.retain_graph = true});
    results[0].backward(grad);
    for (const Tensor& x : inputs) {
      if (x.requires_grad()) results.push_back(x.grad());
    }
    return results;
  };
}

class GpuKernels : public testing::Test {
  void SetUp() override {
    if (!sg::cuda::is_available()) GTEST_SKIP() << "there is no CUDA device";
    sg::manual_seed(0);
  }
};

TEST_F(GpuKernels, map_handles_tails_and_mixed_dtypes) {
  for (const std::int64_t n : {7, 8, 264, 2055}) {
    expect_as_on_cpu(
        {noise({n}), noise({n}, sg::bfloat16), noise({n}, sg::float16), noise({n}) > 0},
        [](const Tensors& x) {
          return Tensors{x[0] + x[1],      x[1] * x[2],   x[2] - 1,    where(x[3], x[1], x[0]),
                         sg::gelu(x[1]),   sg::sin(x[0]), x[0] < x[2], x[0].clone().add_(x[1][0]),
                         sg::dropout(x[2])};
        });
  }
}

TEST_F(GpuKernels, map_rounds_to_16_bits_as_the_cpu_does) {
  const Tensor edges = sg::tensor(
      {1 + 0x1p-8, 1 + 0x3p-8, 1 + 0x1p-11, 65520.0, 0x3p-25, -0.0, double{INFINITY}, double{NAN}});
  const auto narrow = [](const Tensors& x) {
    return Tensors{x[0].to(sg::bfloat16).to(sg::float32), x[0].to(sg::float16).to(sg::float32)};
  };
  expect_as_on_cpu({sg::cat({edges, sg::exp(sg::randn({504}) * 8)})}, narrow, false,
                   support::Nan::matches_nan);
}

TEST_F(GpuKernels, map_follows_strides_in_wide_packs) {
  const auto views = [](const Tensors& x) {
    const Tensor target = x[0].clone();
    target.slice(2, 8, 24).copy_(x[1].slice(0, 0, 16));
    return Tensors{x[0] + x[1],
                   x[0] * x[0].slice(2, 3, 4),
                   x[0].transpose(0, 1).clone(),
                   x[0].slice(2, 4, 20) + 1,
                   x[0].slice(2, 8, 21) + 1,
                   x[0].view({10, 36}).slice(1, 0, 8) + 1,
                   target};
  };
  expect_as_on_cpu({noise({3, 5, 24}, sg::bfloat16), noise({24})}, views, false);
}

TEST_F(GpuKernels, sum_handles_every_shape_of_team) {
  for (const sg::Shape& shape : {sg::Shape{700, 3, 1}, {2, 8200, 1}, {2, 1030, 72}, {3, 5, 8}}) {
    for (const sg::DType dtype : {sg::float32, sg::bfloat16})
      expect_as_on_cpu({noise(shape, dtype)}, [](auto& x) { return Tensors{x[0].sum(1)}; }, false);
  }
}

TEST_F(GpuKernels, norms_handle_long_rows_and_many_rows) {
  const auto layer_norm = with_gradients(
      [](const Tensors& x) { return sg::layer_norm(x[0], x[1].shape(), x[1], x[2]); });
  const auto rms_norm =
      with_gradients([](const Tensors& x) { return sg::rms_norm(x[0], {x[0].size(1)}); });
  for (const sg::Shape& shape : {sg::Shape{530, 8}, {3, 768}, {11, 4104}}) {
    for (const sg::DType dtype : {sg::float32, sg::bfloat16}) {
      expect_as_on_cpu({noise(shape, dtype), noise({shape[1]}, dtype), noise({shape[1]}, dtype)},
                       layer_norm);
    }
    expect_as_on_cpu({noise(shape)}, rms_norm);
  }
}

TEST_F(GpuKernels, softmax_and_cross_entropy_handle_rows_at_every_alignment) {
  const auto losses = with_gradients([](const Tensors& x) {
    return sg::cross_entropy(x[0], x[1], {.reduction = sg::Reduction::none});
  });
  const auto softmax = with_gradients([](const Tensors& x) { return sg::softmax(x[0], 1); });
  for (const sg::Shape& shape : {sg::Shape{530, 9}, {8, 50257}}) {
    const Tensor targets = sg::randint(0, shape[1], {shape[0]});
    targets.slice(0, 1, 4).copy_(sg::tensor({0, -100, static_cast<int>(shape[1] - 1)}));
    const Tensor logits = noise(shape) * 2;
    logits.select(1, 1).fill_(-INFINITY);
    expect_as_on_cpu({logits.to(sg::bfloat16), targets}, losses);
    expect_as_on_cpu({logits, targets}, losses);
    expect_as_on_cpu({logits}, softmax);
  }
}

TEST_F(GpuKernels, scatter_add_adds_in_the_order_of_the_index) {
  const auto embedding = [](const Tensors& x) {
    const Tensor weight = x[0].detach().requires_grad_();
    const Tensor rows = sg::embedding(x[1], weight);
    rows.backward(x[2]);
    return Tensors{rows, weight.grad()};
  };
  for (const std::int64_t count : {8, 1024, 1025, 5000}) {
    const Tensor tokens = sg::randint(0, 40, {count}) * sg::randint(0, 2, {count});
    expect_as_on_cpu({noise({50, 16}), tokens, sg::randn({count, 16})}, embedding, false);
  }
  expect_as_on_cpu(
      {sg::randn({2, 9, 3}), sg::randint(0, 9, {2, 1100, 3}), sg::randn({2, 1100, 3})},
      [](const Tensors& x) { return Tensors{sg::scatter_add(x[0], 1, x[1], x[2])}; }, false);
}

TEST_F(GpuKernels, a_bad_index_is_reported_once_at_the_next_read) {
  const Tensor weight = sg::ones({4, 8}, {.device = gpu});
  for (const int bad : {-1, 4}) {
    const Tensor index = sg::tensor({1, bad, bad}).to(gpu);
    const std::string message = "index " + std::to_string(bad) + " is out of range for size 4";
    EXPECT_TRUE(support::fails_with([&] { sg::embedding(index, weight).sum().item(); }, {message}));
    const Tensor column = weight.select(1, 0);
    EXPECT_TRUE(support::fails_with([&] { sg::scatter_add(column, 0, index, column).sum().item(); },
                                    {message}));
    EXPECT_EQ(weight.sum().item(), 32);
  }
}

TEST_F(GpuKernels, topk_orders_special_values_across_tiles) {
  const Tensor special = sg::tensor({0.0F, -0.0F, NAN, INFINITY, -INFINITY, -NAN});
  const Tensor x = sg::cat({special, noise({3100}), special}).view({1, -1});
  const auto places = [](const Tensors& x) {
    const std::int64_t n = x[0].size(1);
    return Tensors{sg::topk(x[0], n).indices, sg::topk(x[0], n, 1, false).indices,
                   sg::topk(x[0], 1, 1, false).indices, sg::argmax(x[0], 1), sg::argmin(x[0], 1)};
  };
  expect_as_on_cpu({x}, places, false);
  expect_as_on_cpu({sg::randint(-5, 5, {600, 5}) + (1LL << 60)}, places, false);
}

TEST_F(GpuKernels, random_numbers_start_anywhere_in_a_philox_block) {
  using enum kernels::Distribution;
  for (const kernels::Distribution distribution : {uniform, normal, integer, bernoulli}) {
    for (const std::int64_t offset : {0L, 1L, 2L, (1L << 35) + 3}) {
      expect_as_on_cpu({noise({1030})}, [&](const Tensors& x) {
        const double a = distribution == integer ? -3 : 0.25;
        kernels::launch(x[0].device(),
                        kernels::Random{distribution, a, 7, {42, offset}, array_of(x[0])});
        return x;
      });
    }
  }
}

TEST_F(GpuKernels, attention_handles_heads_of_several_tiles) {
  for (const auto& [depth, width] : {std::pair{64, 64}, {136, 8}, {8, 72}, {67, 65}}) {
    for (const sg::DType dtype : {sg::float32, sg::bfloat16, sg::float64}) {
      expect_as_on_cpu({noise({1, 2, 65, depth}, dtype), noise({1, 1, 70, depth}, dtype),
                        noise({1, 1, 70, width}, dtype)},
                       with_gradients([](const Tensors& x) {
                         return sg::scaled_dot_product_attention(
                             x[0], x[1], x[2], {.dropout_p = 0.25, .is_causal = true});
                       }));
    }
  }
}

/// More tensors than a launch's table holds, of mixed dtypes, some empty and some of many blocks.
Tensors many_tensors() {
  const std::vector<std::int64_t> sizes{8192, 0, 1, 8193, 8, 20001};
  const std::vector<sg::DType> dtypes{sg::float32, sg::bfloat16, sg::float32, sg::float64,
                                      sg::float16};
  Tensors tensors;
  for (std::int64_t i = 0; i < 160; ++i)
    tensors.push_back(noise({i < 12 ? sizes[i % sizes.size()] : i}, dtypes[i % dtypes.size()]));
  return tensors;
}

TEST_F(GpuKernels, sum_of_squares_and_scale_take_many_tensors) {
  Tensors tensors = many_tensors();
  const auto measure_and_scale = [](Tensors x) {
    std::vector<Array> arrays;
    for (const Tensor& tensor : x) arrays.push_back(array_of(tensor));
    const Tensor total = sg::ones({}, {.dtype = sg::float64, .device = x[0].device()});
    kernels::launch(total.device(), kernels::Scale{arrays, array_of(total / 2)});
    kernels::launch(total.device(), kernels::SumOfSquares{arrays, array_of(total)});
    x.push_back(total.to(sg::float32));
    return x;
  };
  expect_as_on_cpu(tensors, measure_and_scale);

  const Tensor huge = sg::full({9}, 0x1p100, {.device = gpu});  // its square is no float
  const Tensor total = sg::zeros({}, {.dtype = sg::float64, .device = gpu});
  kernels::launch(gpu, kernels::SumOfSquares{{&array_of(huge), 1}, array_of(total)});
  EXPECT_EQ(total.item(), 9 * 0x1p200);
}

TEST_F(GpuKernels, adam_takes_many_tensors_and_skips_on_the_device) {
  expect_as_on_cpu(many_tensors(), [](const Tensors& values) {
    const sg::Device device = values[0].device();
    Tensors results = values;
    std::vector<kernels::Adam::Slot> slots;
    for (const Tensor& value : values) {
      const auto state = [&](const sg::Shape& shape, sg::DType dtype) {
        return array_of(results.emplace_back(sg::zeros(shape, {.dtype = dtype, .device = device})));
      };
      const sg::DType wide = sg::detail::compute_type(value.dtype());
      slots.push_back({array_of(value), array_of(noise(value.shape(), value.dtype()).to(device)),
                       state(value.shape(), wide), state(value.shape(), wide), 0,
                       state({}, sg::int64)});
    }
    for (const bool skip : {false, true, false}) {
      for (kernels::Adam::Slot& slot : slots) ++slot.step;
      const Tensor flag = sg::full({}, skip, {.device = device});
      kernels::launch(device,
                      kernels::Adam{slots, 0.25, 0.9, 0.95, 1e-8, 0.1, true, array_of(flag)});
    }
    return results;
  });
}

}  // namespace
