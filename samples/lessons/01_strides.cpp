// An array is a window on flat memory: a shape, strides and an offset. Views only change those.

#include <fmt/format.h>

#include <numeric>

#include "lesson.h"

using Numbers = std::vector<std::int64_t>;

struct View {
  Numbers shape;
  Numbers strides;  // how far apart neighbours lie in memory, for each dimension
  std::int64_t offset = 0;
};

// Exercise: row-major, so the last dimension's neighbours are neighbours in memory.
View contiguous(const Numbers& shape) {
  View view{shape, Numbers(shape.size())};
  std::exclusive_scan(shape.rbegin(), shape.rend(), view.strides.rbegin(), std::int64_t{1},
                      std::multiplies());
  return view;
}

// Exercise: where element number `element` of the view, counted in row-major order, lies in memory.
std::int64_t address(const View& view, std::int64_t element) {
  std::int64_t place = view.offset;
  for (std::size_t dim = view.shape.size(); dim-- > 0;) {
    place += element % view.shape[dim] * view.strides[dim];
    element /= view.shape[dim];
  }
  return place;
}

// Exercise.
View transpose(View view, int a, int b) {
  std::swap(view.shape[a], view.shape[b]);
  std::swap(view.strides[a], view.strides[b]);
  return view;
}

// Exercise: Python's [start::step] along `dim`.
View slice(View view, int dim, std::int64_t start, std::int64_t step) {
  view.offset += start * view.strides[dim];
  view.shape[dim] = (view.shape[dim] - start + step - 1) / step;
  view.strides[dim] *= step;
  return view;
}

// Exercise: broadcasting repeats a dimension of size 1 without any memory.
View expand(View view, int dim, std::int64_t size) {
  view.shape[dim] = size;
  view.strides[dim] = 0;
  return view;
}

/// Each element of memory holds its own address, so the library's values show where it reads.
void show(const std::string& name, const View& view, const Tensor& expected) {
  Numbers addresses(expected.numel());
  for (std::int64_t i = 0; i < expected.numel(); ++i) addresses[i] = address(view, i);
  fmt::print("{:22} shape {:7} strides {:7} reads {}\n", name, to_string(sg::Shape(view.shape)),
             to_string(sg::Shape(view.strides)), fmt::join(addresses, " "));
  expect(sg::Shape(view.shape) == expected.shape(), "the shape of " + name);
  expect_close(sg::from_data(addresses, view.shape), expected, name);
}

int main() {
  return grade(1, [](ProcessGroup& /*world*/) {
    const Tensor x = sg::arange(12).view({3, 4});
    const View whole = contiguous({3, 4});
    show("x", whole, x);
    show("x.T", transpose(whole, 0, 1), x.transpose(0, 1));
    show("x[:, 1::2]", slice(whole, 1, 1, 2), x.slice(1, 1, 4, 2));
    show("x.T[2:]", slice(transpose(whole, 0, 1), 0, 2, 1), x.transpose(0, 1).slice(0, 2));
    show("x[2:].expand(3, 4)", expand(slice(whole, 0, 2, 1), 0, 3), x.slice(0, 2).expand({3, 4}));
  });
}
