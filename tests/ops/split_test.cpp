// Runs every row of the op table with its inputs split over ranks. An op gives the result and the
// gradients of one rank, or refuses by name.

#include <algorithm>

#include "ops/op_table.h"
#include "support/checks.h"

namespace op_tests {
namespace {

/// For each input, the dimension along which it is split, or -1.
using Splits = std::vector<std::int64_t>;

/// Splits a tensor along one dimension, and perhaps along another too.
using Splitter = std::function<Tensor(const Tensor& x, std::int64_t dim)>;

/// `x`, split along `dim` into nearly equal parts, of which some may be empty.
Tensor split_along(const Tensor& x, std::int64_t dim, const dist::ProcessGroup& world) {
  const auto table = nn::make<nn::Embedding>(x.size(dim), 1);
  dist::parallelize(*table, world, {{"", dist::TensorSplit::vocabulary}});
  Tensor line = table->weight.detach().squeeze(1);
  for (std::int64_t after = dim + 1; after < x.dim(); ++after) line = line.unsqueeze(-1);
  return split_like(x, line.expand(x.shape()));
}

/// Each input alone along each of its dimensions, and then all at once, alike and crosswise.
std::vector<Splits> splits_of(const std::vector<Tensor>& inputs) {
  std::vector<Splits> all;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    for (std::int64_t dim = 0; dim < inputs[i].dim(); ++dim)
      all.emplace_back(inputs.size(), -1)[i] = dim;
  }
  for (std::int64_t way = 0; inputs.size() > 1 && way < 4; ++way) {
    Splits& together = all.emplace_back();
    for (const Tensor& x : inputs) {
      const std::int64_t from_end = way < 3 ? way : std::ssize(together) % 2;
      together.push_back(std::max<std::int64_t>(x.dim() - 1 - from_end, -1));
    }
  }
  return all;
}

/// The whole outputs, and then the inputs' gradients.
std::vector<Tensor> run(const Case& test, const Splits& splits, const Splitter& split) {
  const Variant& wide = variants()[0];
  const std::vector<Tensor> leaves = make_inputs(test, wide);
  std::vector<Tensor> inputs = leaves;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    leaves[i].requires_grad_(is_differentiated(test.inputs[i], wide));
    if (splits[i] >= 0) inputs[i] = split(leaves[i], splits[i]);
  }
  std::vector<Tensor> results;
  for (const Tensor& output : test.expression(inputs)) {
    const Tensor whole = output.full_tensor();
    EXPECT_EQ(output.full_shape(), whole.shape());
    if (output.requires_grad())
      output.backward(output_gradient(whole, results.size()), {.retain_graph = true});
    results.push_back(whole);
  }
  for (const Tensor& leaf : leaves)
    results.push_back(leaf.grad().defined() ? leaf.grad() : zeros_like(leaf));
  return results;
}

void check_case(const Row& row, const Case& test, const Splitter& split) {
  std::vector<Tensor> expected;
  try {
    expected = run(test, Splits(test.inputs.size(), -1), split);
  } catch (const Error&) {
    return;  // the op does not take these inputs in float64
  }
  for (const Splits& splits : splits_of(make_inputs(test, {}))) {
    SCOPED_TRACE(test.expression.text + " split along " + ::testing::PrintToString(splits));
    try {
      const std::vector<Tensor> actual = run(test, splits, split);
      ASSERT_EQ(actual.size(), expected.size());
      for (std::size_t i = 0; i < actual.size(); ++i) {
        EXPECT_EQ(actual[i].dtype(), expected[i].dtype());
        const double tolerance = actual[i].dtype() == float64 ? 1e-10 : 1e-5;
        EXPECT_TRUE(support::close(actual[i], expected[i], tolerance, support::Nan::matches_nan))
            << "result " << i;
      }
    } catch (const Error& error) {
      EXPECT_THAT(error.what(), ::testing::ContainsRegex("^[a-z_0-9]+: cannot .*make_whole"));
      EXPECT_THAT(row.family,
                  ::testing::Not(::testing::AnyOf("elementwise", "network", "reductions")))
          << "these always have a rule: " << error.what();
    }
  }
}

void check_table(int ranks, const std::function<Splitter(const dist::ProcessGroup&)>& make) {
  dist::spawn(
      [&](dist::ProcessGroup& world) {
        const Splitter split = make(world);
        for (const Row& row : op_table()) {
          for (const Case& test : row.cases) {
            // `shape()` is that of a rank's part, so such an expression means something else.
            const bool takes_shape = test.expression.text.find("shape()") != std::string::npos;
            if (test.expression.error.empty() && !takes_shape) check_case(row, test, split);
          }
        }
      },
      {.ranks = ranks, .threads = 1, .timeout_seconds = 60});
}

class SplitOps : public ::testing::TestWithParam<int> {};

TEST_P(SplitOps, GiveTheWholeResultOrRefuseByName) {
  check_table(GetParam(), [](const dist::ProcessGroup& world) {
    return [=](const Tensor& x, std::int64_t dim) { return split_along(x, dim, world); };
  });
}

INSTANTIATE_TEST_SUITE_P(Ranks, SplitOps, ::testing::Values(2, 3));

TEST(SplitPositions, GiveTheWholeResult) {
  check_table(2, [](const dist::ProcessGroup& world) {
    return [=](const Tensor& x, std::int64_t dim) { return dist::split_context(x, world, dim); };
  });
}

TEST(SplitPositions, GiveTheWholeResultAroundAnotherSplit) {
  check_table(4, [](const dist::ProcessGroup& world) {
    return [mesh = dist::Mesh(world, {{"cp", 2}, {"tp", 2}})](const Tensor& x, std::int64_t dim) {
      if (dim + 1 < x.dim())
        return dist::split_context(split_along(x, dim + 1, mesh["tp"]), mesh["cp"], dim);
      return dist::split_sequence(dist::split_context(x, mesh["cp"], dim), mesh["tp"], dim);
    };
  });
}

}  // namespace
}  // namespace op_tests
