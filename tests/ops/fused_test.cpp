// Each fused op against its composite twin in float64, at sizes that cross the kernels' tiles,
// blocks and thread boundaries.

#include <cmath>

#include "ops/devices.h"
#include "ops/threads.h"
#include "support/checks.h"

namespace {

using sg::Tensor;
using Tensors = std::vector<Tensor>;
using Function = std::function<Tensor(const Tensors&)>;

/// Normal numbers that are exact in every floating type.
Tensor noise(const sg::Shape& shape) {
  return (sg::randn(shape) * 32).to(sg::int32).to(sg::float32) / 32;
}

/// The result, then the gradients. The function runs twice, so that its second backward
/// accumulates.
Tensors evaluate(const Function& function, const Tensors& inputs, sg::DType dtype,
                 sg::Device device) {
  Tensors leaves;
  for (const Tensor& input : inputs)
    leaves.push_back(input.to(dtype).to(device).detach().requires_grad_());
  Tensors results(1);
  for (const std::uint64_t seed : {1, 2}) {
    sg::manual_seed(seed);
    results[0] = function(leaves);
    results[0].backward(noise(results[0].shape()).to(results[0].dtype()).to(device));
  }
  for (const Tensor& leaf : leaves) results.push_back(leaf.grad());
  return results;
}

void expect_twins(const Function& fused, const Function& twin, const Tensors& inputs) {
  const Tensors expected = evaluate(twin, inputs, sg::float64, sg::cpu);
  for (const auto& [dtype, tolerance] : {std::pair{sg::float64, 1e-11},
                                         {sg::float32, 2e-5},
                                         {sg::float16, 4e-3},
                                         {sg::bfloat16, 3e-2}}) {
    for (const sg::Device device : op_tests::devices()) {
      for (const int count : {1, 2}) {
        if (device != sg::cpu && count > 1) continue;
        const op_tests::Threads threads(count);
        const Tensors actual = evaluate(fused, inputs, dtype, device);
        for (std::size_t i = 0; i < actual.size(); ++i) {
          SCOPED_TRACE(testing::Message() << "result " << i << " in " << dtype << " on " << device
                                          << " with " << count << " threads");
          ASSERT_EQ(actual[i].dtype(), dtype);
          ASSERT_EQ(actual[i].shape(), expected[i].shape());
          if (expected[i].numel() == 0) continue;
          // The error of a sum follows the size of its terms, not of the total.
          const double size = 1 + sg::norm(expected[i]).item() / std::sqrt(expected[i].numel());
          const Tensor error = actual[i].to(sg::cpu).to(sg::float64) - expected[i];
          EXPECT_LE(sg::max(abs(error) / (size + abs(expected[i]))).item(), tolerance);
        }
      }
    }
  }
}

void expect_attention(const Tensors& inputs, const sg::AttentionOptions& options) {
  const auto with = [&](auto attention) {
    return [&options, attention](const Tensors& x) {
      sg::AttentionOptions local = options;
      if (local.attn_mask.defined()) local.attn_mask = local.attn_mask.to(x[0].device());
      return attention(x[0], x[1], x[2], local);
    };
  };
  expect_twins(with(sg::scaled_dot_product_attention),
               with(sg::composite::scaled_dot_product_attention), inputs);
}

Tensors attention_inputs(std::int64_t queries, std::int64_t keys, std::int64_t depth = 7) {
  return {noise({2, 2, queries, depth}), noise({2, 2, keys, depth}), noise({2, 2, keys, 19})};
}

class Fused : public testing::Test {
  void SetUp() override { sg::manual_seed(0); }
};

TEST_F(Fused, scaled_dot_product_attention_across_tiles) {
  for (const auto& [queries, keys] :
       {std::pair{1, 200}, {32, 96}, {33, 97}, {104, 40}, {131, 197}}) {
    for (const bool causal : {false, true}) {
      SCOPED_TRACE(testing::Message() << queries << " by " << keys << ", causal " << causal);
      expect_attention(attention_inputs(queries, keys, causal ? 7 : 51), {.is_causal = causal});
    }
  }
}

TEST_F(Fused, scaled_dot_product_attention_in_pairs_and_parts) {
  // Sizes for bfloat16 instructions, with odd ends, and few enough heads to be cut into parts.
  const Tensors inputs{noise({1, 2, 131, 32}), noise({1, 1, 101, 32}), noise({1, 1, 101, 64})};
  expect_attention(inputs, {.is_causal = true, .enable_gqa = true});
  expect_attention(inputs, {.attn_mask = noise({101}) > -1, .dropout_p = 0.25, .enable_gqa = true});
}

TEST_F(Fused, rotary_embedding) {
  const Tensor angles = noise({70, 16});
  const auto turned = [&](bool plainly) {
    return [&, plainly](const Tensors& x) {
      const Tensor heads = x[0].transpose(1, 2);
      const Tensor cosines = sg::cos(angles).to(heads.device());
      const Tensor sines = sg::sin(angles).to(heads.device());
      if (!plainly) return sg::rotary_embedding(heads, cosines, sines);
      const Tensors halves = heads.chunk(2, -1);
      return sg::cat(
          {halves[0] * cosines - halves[1] * sines, halves[1] * cosines + halves[0] * sines}, -1);
    };
  };
  expect_twins(turned(false), turned(true), {noise({2, 70, 5, 32})});
}

TEST_F(Fused, scaled_dot_product_attention_on_a_joint_projection) {
  // Thirds that are neighbours, that come in another order, and that overlap.
  for (const std::array<int, 3> thirds : {std::array{0, 1, 2}, {2, 1, 0}, {1, 1, 1}, {0, 0, 2}}) {
    const auto with = [=](auto attention) {
      return [=](const Tensors& x) {
        const Tensors parts = x[0].chunk(3, -1);
        const auto heads = [&](int i) {
          return parts[thirds.at(i)].view({2, 5, 2, 8}).transpose(1, 2);
        };
        return attention(heads(0), heads(1), heads(2), {.is_causal = true});
      };
    };
    expect_twins(with(sg::scaled_dot_product_attention),
                 with(sg::composite::scaled_dot_product_attention), {noise({2, 5, 48})});
  }
}

TEST_F(Fused, scaled_dot_product_attention_with_masks) {
  const Tensors inputs = attention_inputs(41, 199);
  const Tensor late_keys = sg::arange(199) >= 100;  // hides the whole first tile
  const Tensor some_queries = sg::arange(41).unsqueeze(1) > 34;
  for (const Tensor& mask : {noise({2, 1, 41, 199}) > 0, noise({199, 41}).transpose(0, 1),
                             noise({2, 1, 199}).to(sg::bfloat16), late_keys, some_queries}) {
    SCOPED_TRACE(to_string(mask.shape()));
    expect_attention(inputs, {.attn_mask = mask});
    expect_attention(inputs, {.attn_mask = mask, .is_causal = true, .scale = 0.25});
  }
}

TEST_F(Fused, scaled_dot_product_attention_with_shared_heads) {
  const Tensor by_position = noise({2, 37, 6, 5}).transpose(1, 2);
  expect_attention({by_position, noise({2, 2, 101, 5}), noise({2, 2, 101, 3})},
                   {.enable_gqa = true});
  expect_attention({by_position, noise({2, 1, 101, 5}), noise({101, 3})}, {.is_causal = true});
  expect_attention({noise({37, 5}), noise({2, 1, 3, 101, 5}), noise({3, 101, 3})}, {});
}

TEST_F(Fused, scaled_dot_product_attention_drops_what_dropout_drops) {
  const Tensors inputs = attention_inputs(45, 103);
  expect_attention(inputs, {.dropout_p = 0.3});
  expect_attention(inputs, {.dropout_p = 0.5, .is_causal = true});
  expect_attention(inputs, {.dropout_p = 1});
  expect_attention({noise({2, 4, 45, 7}), inputs[1], inputs[2]},
                   {.dropout_p = 0.3, .enable_gqa = true});
}

const std::vector<sg::Shape> row_shapes{{1, 2}, {3, 17}, {261, 67}, {5, 4099}};

TEST_F(Fused, softmax_and_log_softmax) {
  for (const sg::Shape& shape : row_shapes) {
    for (const int dim : {0, 1}) {
      SCOPED_TRACE(to_string(shape) + " along " + std::to_string(dim));
      const Tensors inputs{noise(shape) * 2};
      expect_twins([=](const Tensors& x) { return sg::softmax(x[0], dim); },
                   [=](const Tensors& x) { return sg::composite::softmax(x[0], dim); }, inputs);
      expect_twins([=](const Tensors& x) { return sg::log_softmax(x[0], dim); },
                   [=](const Tensors& x) { return sg::composite::log_softmax(x[0], dim); },
                   {inputs[0] / 8});  // 16 bits cannot carry large logarithms into backward
    }
  }
}

TEST_F(Fused, layer_norm) {
  for (const sg::Shape& shape : row_shapes) {
    SCOPED_TRACE(to_string(shape));
    expect_twins(
        [&](const Tensors& x) { return sg::layer_norm(x[0], {shape[1]}, x[1], x[2], 0.01); },
        [](const Tensors& x) { return sg::composite::layer_norm(x[0], x[1], x[2], 0.01); },
        {noise(shape), noise({shape[1]}), noise({shape[1]})});
  }
}

TEST_F(Fused, rms_norm) {
  for (const sg::Shape& shape : row_shapes) {
    SCOPED_TRACE(to_string(shape));
    expect_twins([&](const Tensors& x) { return sg::rms_norm(x[0], {shape[1]}, x[1], 0.01); },
                 [](const Tensors& x) { return sg::composite::rms_norm(x[0], x[1], 0.01); },
                 {noise(shape), noise({shape[1]})});
  }
}

TEST_F(Fused, cross_entropy) {
  for (const sg::Shape& shape : row_shapes) {
    const Tensor targets = sg::randint(0, shape[1], {shape[0]});
    for (const sg::CrossEntropyOptions& options :
         {sg::CrossEntropyOptions{},
          {.ignore_index = targets[0].item<std::int64_t>()},
          {.reduction = sg::Reduction::none, .label_smoothing = 0.1},
          {.reduction = sg::Reduction::sum}}) {
      SCOPED_TRACE(to_string(shape));
      expect_twins(
          [&](const Tensors& x) {
            return sg::cross_entropy(x[0], targets.to(x[0].device()), options);
          },
          [&](const Tensors& x) { return sg::composite::cross_entropy(x[0], targets, options); },
          {noise(shape) * 2});
    }
  }
}

TEST_F(Fused, cross_entropy_with_class_weights) {
  for (const sg::Shape& shape : row_shapes) {
    SCOPED_TRACE(to_string(shape));
    const Tensor targets = sg::randint(0, shape[1], {shape[0]});
    const Tensor weight = sg::rand({shape[1]}) + 0.5;
    const auto options = [&](const Tensor& logits) {
      return sg::CrossEntropyOptions{.label_smoothing = 0.1, .weight = weight.to(logits.device())};
    };
    expect_twins(
        [&](const Tensors& x) {
          return sg::cross_entropy(x[0], targets.to(x[0].device()), options(x[0]));
        },
        [&](const Tensors& x) {
          return sg::composite::cross_entropy(x[0], targets, options(x[0]));
        },
        {noise(shape) * 2});
  }
}

TEST_F(Fused, cross_entropy_overwrites_only_logits_that_nobody_holds) {
  for (const sg::Device device : op_tests::devices()) {
    const Tensor x = noise({64, 256}).to(device).requires_grad_();
    const Tensor targets = sg::arange(64, {.device = device});
    const Tensor held = x * 2;
    sg::cross_entropy(held, targets).backward();
    EXPECT_TRUE(support::identical(held, x * 2));

    const Tensor expected = x.grad();
    x.set_grad({});
    const Tensor loss = sg::cross_entropy(x + x, targets);
    loss.backward({}, {.retain_graph = true});
    sg::reset_peak_memory_stats(device);
    const std::int64_t before = sg::memory_stats(device).live_bytes;
    loss.backward();
    EXPECT_LT(sg::memory_stats(device).peak_bytes - before, x.numel());
    EXPECT_TRUE(support::close(x.grad(), expected * 2));
  }
}

TEST_F(Fused, norms_can_round_as_a_product_would) {
  for (const sg::Device device : op_tests::devices()) {
    const Tensor x = noise({5, 24}).to(device);
    const sg::Autocast precision(sg::bfloat16);
    EXPECT_TRUE(support::identical(sg::layer_norm(x, {24}, {}, {}, 1e-5, sg::NormOutput::lowered),
                                   sg::layer_norm(x, {24}).to(sg::bfloat16)));
    EXPECT_TRUE(support::identical(sg::rms_norm(x, {24}, {}, {}, sg::NormOutput::lowered),
                                   sg::rms_norm(x, {24}).to(sg::bfloat16)));
  }
}

TEST_F(Fused, linear) {
  for (const sg::Shape& sizes :
       {sg::Shape{1, 1, 1}, {67, 131, 45}, {1, 300, 70}, {150, 33, 1}, {5, 0, 3}}) {
    SCOPED_TRACE(to_string(sizes));
    expect_twins([](const Tensors& x) { return sg::linear(x[0], x[1], x[2]); },
                 [](const Tensors& x) { return sg::composite::linear(x[0], x[1], x[2]); },
                 {noise({2, sizes[0], sizes[1]}), noise({sizes[2], sizes[1]}), noise({sizes[2]})});
  }
}

/// Views of [batch, 2 rows + 1, 2 columns + 1] as [batch, rows, columns], and of its transpose.
Tensor laid_out(const Tensor& x, int layout) {
  const std::int64_t rows = x.size(-2) / 2;
  const std::int64_t columns = x.size(-1) / 2;
  Tensor padded = x.slice(-2, 1, rows + 1).slice(-1, 1, columns + 1);
  switch (layout) {
    case 0:
      return padded.contiguous();
    case 1:
      return padded;
    case 2:
      return x.transpose(-2, -1).clone().slice(-1, 0, rows).slice(-2, 0, columns).transpose(-2, -1);
    case 3:
      return x.slice(-2, 1, x.size(-2), 2).slice(-1, 1, x.size(-1), 2);
    default:
      return padded.slice(-2, 0, 1).expand(padded.shape());
  }
}

TEST_F(Fused, matmul_in_every_layout) {
  const std::vector<sg::Shape> sizes{{1, 1, 1}, {1, 9, 5}, {9, 1, 5}, {9, 5, 1},
                                     {0, 3, 2}, {3, 0, 2}, {3, 2, 0}, {38, 29, 51}};
  for (const sg::Shape& size : sizes) {
    for (int layout = 0; layout < 5; ++layout) {
      const Tensor a = noise({3, 2 * size[0] + 1, 2 * size[1] + 1});
      const Tensor b = noise({3, 2 * size[1] + 1, 2 * size[2] + 1});
      const auto left = [=](const Tensors& x) { return laid_out(x[0], layout); };
      const auto right = [=](const Tensors& x) { return laid_out(x[1], (layout + 2) % 5); };
      const auto product = [=](const Tensors& x) { return sg::matmul(left(x), right(x)); };
      const auto by_sums = [=](const Tensors& x) {
        return (left(x).unsqueeze(-1) * right(x).unsqueeze(-3)).sum(-2);
      };
      SCOPED_TRACE(to_string(size) + " in layout " + std::to_string(layout));
      // The scale keeps the sums over an expanded dimension within 16 bits' reach.
      expect_twins(product, by_sums, {a / 4, b / 4});
      expect_twins(product, by_sums, {a[0] / 4, b[0] / 4});
    }
  }
}

}  // namespace
