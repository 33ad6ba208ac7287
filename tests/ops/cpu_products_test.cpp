// Our own products on the CPU, whichever this machine would choose, and how work is divided.

#include <atomic>
#include <thread>

#include "ops/threads.h"
#include "shardgrad/autograd/tensor_impl.h"
#include "shardgrad/kernels/cpu/attention_parts.h"
#include "shardgrad/kernels/cpu/blocked_matmul.h"
#include "shardgrad/kernels/cpu/parallel.h"
#include "support/checks.h"

namespace {

namespace cpu = sg::kernels::cpu;
using sg::Tensor;
using sg::detail::array_of;
using support::identical;

/// Small whole numbers, whose products are exact in every type. It starts at an odd address.
Tensor whole_numbers(std::int64_t rows, std::int64_t columns, bool transposed, sg::DType dtype) {
  if (transposed) return whole_numbers(columns, rows, false, dtype).transpose(0, 1);
  return sg::randint(-2, 3, {rows * columns + 1})
      .to(dtype)
      .slice(0, rows % 2, rows * columns + rows % 2)
      .view({rows, columns});
}

Tensor by_definition(const Tensor& a, const Tensor& b) {
  const auto left = a.to_vector<std::int32_t>();
  const auto right = b.transpose(0, 1).to_vector<std::int32_t>();
  const std::int64_t depth = a.size(1);
  std::vector<std::int32_t> sums;
  for (const std::int32_t* row = left.data(); row != left.data() + left.size(); row += depth) {
    for (const std::int32_t* column = right.data(); column != right.data() + right.size();
         column += depth) {
      std::int32_t sum = 0;
      for (std::int64_t k = 0; k < depth; ++k) sum += row[k] * column[k];
      sums.push_back(sum);
    }
  }
  return sg::from_data(sums, {a.size(0), b.size(1)});
}

TEST(OwnProduct, IsExactAcrossTilesBlocksAndOddEnds) {
  for (const auto& [rows, depth, columns] :
       {std::array{2, 3, 2}, {541, 9, 273}, {55, 801, 70}, {50, 1540, 64}}) {
    for (int layout = 0; layout < 4; ++layout) {
      const auto operands = [&, rows = rows, depth = depth, columns = columns](sg::DType dtype) {
        sg::manual_seed(layout);
        const Tensor a = whole_numbers(rows, depth, layout / 2 == 1, dtype);
        return std::pair(a, whole_numbers(depth, columns, layout % 2 == 1, dtype));
      };
      const Tensor product = std::apply(by_definition, operands(sg::int64));
      for (const sg::DType dtype :
           {sg::bfloat16, sg::float16, sg::float32, sg::float64, sg::int64}) {
        SCOPED_TRACE(testing::Message() << product.shape() << dtype << " in layout " << layout);
        const auto [a, b] = operands(dtype);
        for (const sg::DType result : {dtype, sg::detail::compute_type(dtype)}) {
          const Tensor out = sg::ones(product.shape(), {.dtype = result});
          cpu::blocked_matmul({array_of(a), array_of(b), {array_of(out), true}});
          EXPECT_TRUE(identical(out, (product + 1).to(result)));

          const Tensor bias = sg::randint(-9, 9, {columns}).to(dtype);
          const Tensor before = sg::empty(product.shape(), {.dtype = result});
          cpu::blocked_matmul({array_of(a),
                               array_of(b),
                               {array_of(out)},
                               array_of(bias),
                               sg::kernels::Epilogue::relu,
                               array_of(before)});
          EXPECT_TRUE(identical(before, (product + bias.to(sg::int32)).to(result)));
          EXPECT_TRUE(identical(out, sg::relu(before)));
        }
      }
    }
  }
}

TEST(FewRows, AreMultipliedExactly) {
  for (const sg::DType dtype : {sg::bfloat16, sg::float16, sg::float32}) {
    for (const std::int64_t rows : {1, 4}) {
      const Tensor x = whole_numbers(rows, 77, rows == 4, dtype);
      const Tensor weight = whole_numbers(1001, 77, false, dtype);
      const Tensor bias = sg::randint(-9, 9, {1001});
      EXPECT_TRUE(identical(sg::linear(x, weight, bias.to(dtype), sg::Activation::relu),
                            sg::relu(by_definition(x, weight.transpose(0, 1)) + bias).to(dtype)));
    }
  }
}

TEST(Threads, DoNotChangeTheBitsOfOurProductOrOfAttention) {
  for (const sg::DType dtype : {sg::float32, sg::bfloat16}) {
    const auto results = [&](int count) {
      const op_tests::Threads threads(count);
      sg::manual_seed(0);
      const sg::TensorOptions leaf{.dtype = dtype, .requires_grad = true};
      const std::vector<Tensor> inputs{sg::randn({1, 6, 150, 32}, leaf),
                                       sg::randn({1, 3, 150, 32}, leaf),
                                       sg::randn({1, 3, 150, 32}, leaf)};
      const Tensor mixed = sg::scaled_dot_product_attention(
          inputs[0], inputs[1], inputs[2], {.is_causal = true, .enable_gqa = true});
      std::vector<Tensor> all = sg::autograd::grad({(mixed * mixed).sum()}, inputs);
      all.push_back(sg::randn({100, 300}));
      cpu::blocked_matmul({array_of(sg::randn({100, 900}).to(dtype)),
                           array_of(sg::randn({900, 300}).to(dtype)),
                           {array_of(all.back()), true}});
      return all;
    };
    const std::vector<Tensor> alone = results(1);
    for (const int count : {2, 3, 7}) {
      const std::vector<Tensor> together = results(count);
      for (std::size_t i = 0; i < alone.size(); ++i)
        EXPECT_TRUE(identical(together[i], alone[i])) << i;
    }
  }
}

TEST(Threads, TakeOverTheTasksOfOneThatIsHeldUp) {
  const op_tests::Threads threads(2);
  std::atomic<int> done = 0;
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(30);
  cpu::for_each_task(10, [&](std::int64_t task) {
    while (task == 0 && done < 9 && std::chrono::steady_clock::now() < deadline)
      std::this_thread::yield();
    EXPECT_TRUE(task > 0 || done == 9);
    ++done;
  });
  EXPECT_EQ(done, 10);
}

TEST(Threads, ThirtyTwoAllHaveWorkOnGpt2AndLlama) {
  struct Model {
    std::int64_t tokens;
    std::vector<std::pair<std::int64_t, std::int64_t>> layers;
    sg::Shape queries;
    sg::Shape keys;
  };
  const Model gpt2{1024,
                   {{768, 2304}, {768, 768}, {768, 3072}, {3072, 768}, {768, 50257}},
                   {1, 12, 1024, 64},
                   {1, 12, 1024, 64}};
  const Model llama{512,
                    {{576, 576}, {576, 192}, {576, 1536}, {1536, 576}, {576, 49152}},
                    {2, 9, 256, 64},
                    {2, 3, 256, 64}};
  const op_tests::Threads threads(32);
  for (const Model& model : {gpt2, llama}) {
    for (const auto& [in, out] : model.layers) {
      // The narrowest has 3 panels, and 33 tiles would need a second round.
      for (const auto& [rows, columns] :
           {std::pair(model.tokens, out), {model.tokens, in}, {out, in}})
        EXPECT_GE(cpu::TileGrid(rows, columns, 32).count(), columns > 192 ? 32 : 30)
            << rows << " by " << columns;
    }
    const cpu::AttentionParts parts(model.queries, model.keys);
    EXPECT_TRUE(parts.are_spread(32));
    EXPECT_GE(parts.key_heads * parts.count, 32);
    // Norms, rotary positions, losses and elementwise ops divide rows or blocks of at most a row.
    std::atomic<int> runs = 0;
    cpu::parallel_for(model.tokens / 16, model.layers[0].first * 16, [&](auto, auto) { ++runs; });
    EXPECT_GE(runs, 32);
  }
}

}  // namespace
