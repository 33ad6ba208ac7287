#include "ops/op_table.h"

namespace op_tests {
namespace {

const std::vector<std::string> integers{"int64", "int32", "uint8"};

/// The output, and the running statistics afterwards.
std::vector<Tensor> normalise_and_track(const Tensor& x) {
  const TensorOptions options{.dtype = promote_types(x.dtype(), float32), .device = x.device()};
  const Tensor mean = full({4}, 0.5, options);
  const Tensor variance = full({4}, 2, options);
  return {batch_norm(x, mean, variance, {}, {}, true, 0.25, 0.5), mean.to(float32),
          variance.to(float32)};
}

Tensor levels(const Tensor& x) { return arange(1, 5, 1, {.device = x.device()}).to(x.dtype()); }

std::vector<Row> rows() {
  const Input images = reals({2, 1, 4, 5});
  const Input one_image = reals({1, 5, 6});
  const Input small = fractions({2, 4, 4, 5});
  const Input four = reals({4});
  const Input ties{{1, 1, 6}, {1, 1, -INFINITY, -INFINITY, 5, NAN}};
  return {
      {"conv2d",
       {{{fractions({2, 4, 5, 4}), fractions({1, 4, 4, 4}), reals({1})},
         AS("conv2d(a, b, c, stride=2, padding=1)", conv2d(a, b, c, {.stride = 2, .padding = 1}))},
        {{fractions({1, 4, 5}), reals({4, 1, 1, 4})}, SAME(conv2d(a, b))},
        {{fractions({1, 4, 4, 5}), fractions({4, 1, 1, 4}), four},
         AS("conv2d(a, b, c, stride=(3, 1), padding=(0, 1), dilation=(1, 2), groups=4)",
            conv2d(a, b, c,
                   {.stride = {3, 1}, .padding = {0, 1}, .dilation = {1, 2}, .groups = 4}))},
        {{matrix, small}, FAILS("conv2d: needs [batch, channels, height, width]", conv2d(a, b))},
        {{images, matrix}, FAILS("conv2d: the weight must be [output channels,", conv2d(a, b))},
        {{images, small},
         FAILS("input [2, 1, 4, 5] has 1 channels, but weight [2, 4, 4, 5] takes 4", conv2d(a, b))},
        {{small}, FAILS("0 groups do not divide", conv2d(a, a, {}, {.groups = 0}))},
        {{small, four}, FAILS("bias [4] does not fit weight [2, 4, 4, 5]", conv2d(a, a, b))},
        {{small, small.as(float64)}, FAILS("dtypes differ: float32 and float64", conv2d(a, b))},
        {{small},
         FAILS("a kernel of [4, 5] with dilation [2, 2] does not fit in input [2, 4, 4, 5]",
               conv2d(a, a, {}, {.dilation = 2}))},
        {{small},
         FAILS("the stride must be one or two numbers from 1", conv2d(a, a, {}, {.stride = 0}))},
        {{small},
         FAILS("the padding must be one or two numbers from 0",
               conv2d(a, a, {}, {.padding = {1, 1, 1}}))}},
       integers},
      {"max_pool2d",
       {{{images}, SAME(max_pool2d(a, 2))},
        {{one_image},
         AS("max_pool2d(a, 3, 2, 1, ceil_mode=true)",
            max_pool2d(a, 3, {.stride = 2, .padding = 1, .ceil_mode = true}))},
        {{one_image},
         AS("max_pool2d(a, 2, 2, 1, ceil_mode=true)",
            max_pool2d(a, 2, {.padding = 1, .ceil_mode = true}))},
        {{one_image},
         AS("max_pool2d(a, (2, 3), (1, 2), (1, 0), (3, 1))",
            max_pool2d(a, {2, 3}, {.stride = {1, 2}, .padding = {1, 0}, .dilation = {3, 1}}))},
        {{ties}, SAME(max_pool2d(a, {1, 2}))},
        {{images}, FAILS("max_pool2d: a kernel of [5, 5]", max_pool2d(a, 5))},
        {{images},
         FAILS("the padding must be at most half the kernel size, got 2 and 3",
               max_pool2d(a, 3, {.padding = 2}))}},
       integers},
      {"avg_pool2d",
       {{{images}, SAME(avg_pool2d(a, 2))},
        {{one_image},
         AS("avg_pool2d(a, 3, 2, 1, true)",
            avg_pool2d(a, 3, {.stride = 2, .padding = 1, .ceil_mode = true}))},
        {{one_image},
         AS("avg_pool2d(a, (2, 3), (3, 2), 1, true, false)",
            avg_pool2d(
                a, {2, 3},
                {.stride = {3, 2}, .padding = 1, .ceil_mode = true, .count_include_pad = false}))},
        {{one_image},
         AS("avg_pool2d(a, 3, divisor_override=4)", avg_pool2d(a, 3, {.divisor_override = 4}))},
        {{images}, FAILS("the divisor cannot be 0", avg_pool2d(a, 2, {.divisor_override = 0}))}},
       {"int64"}},
      {"adaptive_avg_pool2d",
       {{{images}, AS("F.adaptive_avg_pool2d(a, 1)", adaptive_avg_pool2d(a, 1))},
        {{reals({1, 5, 4})},
         AS("F.adaptive_avg_pool2d(a, (3, 6))", adaptive_avg_pool2d(a, {3, 6}))},
        {{images},
         FAILS("the output size must be one or two numbers from 1", adaptive_avg_pool2d(a, 0))}}},
      {"group_norm",
       {{{reals({2, 4, 5}), four, four}, SAME(group_norm(a, 2, b, c))},
        {{reals({2, 4})}, AS("group_norm(a, 1, eps=0.5)", group_norm(a, 1, {}, {}, 0.5))},
        {{matrix},
         FAILS("group_norm: 2 groups do not divide the channels of [2, 3]", group_norm(a, 2))},
        {{four}, FAILS("group_norm: needs [batch, channels, ...], got [4]", group_norm(a, 2))}}},
      {"batch_norm",
       {{{reals({2, 4, 1, 4}), four, four},
         AS("F.batch_norm(a, None, None, b, c, true)", batch_norm(a, {}, {}, b, c, true))},
        {{reals({5, 4})},
         AS("(lambda m, v: [F.batch_norm(a, m, v, None, None, true, 0.25, 0.5), m.float(), "
            "v.float()])"
            "(*[full([4], x, dtype=promote_types(a.dtype, float32)) for x in (0.5, 2)])",
            normalise_and_track(a))},
        {{reals({2, 4, 1}), four, four},
         AS("F.batch_norm(a, arange(1, 5).to(a.dtype) / 4, arange(1, 5).to(a.dtype), b, c)",
            batch_norm(a, levels(a) / 4, levels(a), b, c))},
        {{matrix}, FAILS("needs both running statistics", batch_norm(a, {}, {}))},
        {{matrix, four},
         FAILS("input [2, 3] has 3 channels, but a weight, bias or statistic has shape [4]",
               batch_norm(a, b, b))},
        {{reals({1, 4})},
         FAILS("training needs more than one value in each channel, got [1, 4]",
               batch_norm(a, {}, {}, {}, {}, true))}}},
  };
}

const Family family("images", rows);

}  // namespace
}  // namespace op_tests
