#include "grading/checks.h"

#include <algorithm>
#include <numeric>

#include "strides.h"

namespace {

using namespace course;

Numbers numbers(const sg::Shape& shape) { return {shape.begin(), shape.end()}; }
std::string text(const Numbers& list) { return to_string(sg::Shape(list)); }
std::string text(const View& view) {
  return fmt::format("shape {}, strides {}, offset {}", text(view.shape), text(view.strides),
                     view.offset);
}

/// Each element holds its own address, so the values of the library's views show where they read.
Tensor memory(const sg::Shape& shape) { return sg::arange(shape.numel()).view(shape); }

View view_of(const Tensor& x) {
  return {numbers(x.shape()), numbers(x.strides()), *x.data_ptr<const std::int64_t>()};
}

Tensors examples() {
  const Tensor block = memory({2, 3, 4});
  return {memory({7})[5],
          memory({12}).slice(0, 1, 12, 2),
          memory({3, 4}).transpose(0, 1),
          memory({5, 7}).slice(0, 1).slice(1, 1),
          block,
          block.permute({2, 0, 1}),
          block.slice(2, 1, 4, 2),
          block.slice(1, 1),
          block.slice(1, 2),
          memory({3, 2, 4}).permute({1, 0, 2}).slice(0, 1).permute({1, 0, 2}),
          memory({5, 3, 4}).permute({1, 0, 2}).slice(1, 2, 3),
          memory({2, 4})[1].expand({2, 3, 4}),
          memory({3, 1}).expand({2, 3, 2})};
}

void expect_view(const View& yours, const View& expected, const std::string& call) {
  bool same = yours.shape == expected.shape && yours.offset == expected.offset &&
              yours.strides.size() == expected.strides.size();
  for (std::size_t dim = 0; same && dim < expected.shape.size(); ++dim)
    same = expected.shape[dim] == 1 || yours.strides[dim] == expected.strides[dim];
  if (!same)
    throw sg::Error(
        fmt::format("{}\ngives {}\nand should give {}", call, text(yours), text(expected)));
}

void check_address() {
  for (const Tensor& x : examples()) {
    const View view = view_of(x);
    expect_view(contiguous(view.shape), view_of(memory(x.shape())),
                "contiguous of " + text(view.shape));
    const Numbers places = x.to_vector<std::int64_t>();
    for (std::int64_t i = 0; i < x.numel(); ++i) {
      const std::int64_t place = address(view, i);
      expect(place == places[i], fmt::format("with {}, element {} lies at {}, and not at {}",
                                             text(view), i, places[i], place));
    }
  }
  const View huge{{3, 100'000, 100'000}, {10'000'000'000, 100'000, 1}};
  expect_view(contiguous(huge.shape), huge, "contiguous of " + text(huge.shape));
  expect(address(huge, 29'999'999'998) == 29'999'999'998, "an address above 2^32 is wrong");
}

void check_permute() {
  for (const Tensor& x : examples()) {
    Numbers order(x.dim());
    std::iota(order.begin(), order.end(), 0);
    do {
      expect_view(permute(view_of(x), order), view_of(x.permute(order)),
                  fmt::format("permuting {} by {}", text(view_of(x)), text(order)));
    } while (std::ranges::next_permutation(order).found);
  }
}

void check_slice() {
  for (const Tensor& x : examples())
    for (int dim = 0; dim < x.dim(); ++dim)
      for (std::int64_t end = 1; end <= x.size(dim); ++end)
        for (std::int64_t start = 0; start < end; ++start)
          for (const std::int64_t step : {1, 2, 3})
            expect_view(slice(view_of(x), dim, start, end, step),
                        view_of(x.slice(dim, start, end, step)),
                        fmt::format("taking {}:{}:{} in dimension {} of {}", start, end, step, dim,
                                    text(view_of(x))));
}

void check_expand() {
  for (const Tensor& x : examples())
    for (const Numbers& front : {Numbers{}, Numbers{3}, Numbers{4, 1}})
      for (const std::int64_t grown : {1, 4}) {
        Numbers shape = front;
        for (const std::int64_t size : x.shape()) shape.push_back(size == 1 ? grown : size);
        expect_view(expand(view_of(x), shape), view_of(x.expand(shape)),
                    fmt::format("expanding {} to {}", text(view_of(x)), text(shape)));
      }
}

/// Every shape of up to three dimensions that has so many elements.
std::vector<Numbers> shapes_of(std::int64_t count) {
  std::vector<Numbers> shapes{{count}};
  if (count == 1) shapes.emplace_back();
  for (std::int64_t a = 1; a <= count; ++a) {
    if (count % a != 0) continue;
    shapes.push_back({a, count / a});
    for (std::int64_t b = 1; b <= count / a; ++b)
      if (count / a % b == 0) shapes.push_back({a, b, count / a / b});
  }
  return shapes;
}

void check_reshape() {
  for (const Tensor& x : examples())
    for (const Numbers& shape : shapes_of(x.numel())) {
      const std::optional<View> yours = reshape(view_of(x), shape);
      const std::string call = fmt::format("reshaping {} to {}", text(view_of(x)), text(shape));
      const Tensor expected = x.reshape(shape);
      const bool is_view = expected.data_ptr() == x.data_ptr();
      expect(yours || !is_view, call + " needs no copy, but gives std::nullopt");
      expect(!yours || is_view, call + " needs a copy, and should give std::nullopt");
      if (yours) expect_view(*yours, view_of(expected), call);
    }
}

void measure() {
  const View x = contiguous({64, 64});
  const std::vector<std::pair<std::string, View>> views{
      {"x", x},
      {"x transposed", permute(x, {1, 0})},
      {"its even columns", slice(x, 1, 0, 64, 2)},
      {"its even rows", slice(x, 0, 0, 64, 2)},
      {"its first column, expanded", expand(slice(x, 1, 0, 1, 1), {64, 64})}};
  fmt::print("{:28}{:10}{:10}{:14}{}\n", "view", "shape", "strides", "to flatten",
             "changes of cache line in 100 reads");
  for (const auto& [name, view] : views) {
    const std::int64_t count = sg::Shape(view.shape).numel();
    int changes = 1;
    for (std::int64_t i = 1; i < count; ++i)
      changes += address(view, i) / 16 != address(view, i - 1) / 16;
    fmt::print("{:28}{:10}{:10}{:14}{:.1f}\n", name, text(view.shape), text(view.strides),
               reshape(view, {count}) ? "is free" : "takes a copy", 100.0 * changes / count);
  }

  const View& expanded = views.back().second;
  std::vector<int> matrix(sg::Shape(x.shape).numel());
  for (std::int64_t i = 0; i < std::ssize(matrix); ++i) ++matrix.at(address(expanded, i));
  fmt::print(
      "\nAfter adding 1 to each element of the expanded view in turn, a row of zeros begins {} {} "
      "{}\n",
      matrix[0], matrix[1], matrix[2]);
}

}  // namespace

int main(int argc, char** argv) {
  return run_lesson(argc, argv,
                    {{"address", check_address},
                     {"permute", check_permute},
                     {"slice", check_slice},
                     {"expand", check_expand},
                     {"reshape", check_reshape}},
                    measure);
}
