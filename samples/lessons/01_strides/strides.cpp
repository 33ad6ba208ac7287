// The handout is docs/course/01_strides.md, and strides.h says what each function must do.

#include "strides.h"

View contiguous(const Numbers& shape) {
  // BEGIN SOLUTION
  View view{shape, Numbers(shape.size())};
  std::int64_t stride = 1;
  for (std::size_t dim = shape.size(); dim-- > 0;) {
    view.strides[dim] = stride;
    stride *= shape[dim];
  }
  return view;
  // END SOLUTION
}

std::int64_t address(const View& view, std::int64_t element) {
  // BEGIN SOLUTION
  std::int64_t place = view.offset;
  for (std::size_t dim = view.shape.size(); dim-- > 0;) {
    place += element % view.shape[dim] * view.strides[dim];
    element /= view.shape[dim];
  }
  return place;
  // END SOLUTION
}

View permute(const View& view, const Numbers& order) {
  // BEGIN SOLUTION
  View result = view;
  for (std::size_t dim = 0; dim < order.size(); ++dim) {
    result.shape[dim] = view.shape[order[dim]];
    result.strides[dim] = view.strides[order[dim]];
  }
  return result;
  // END SOLUTION
}

View slice(const View& view, int dim, std::int64_t start, std::int64_t end, std::int64_t step) {
  // BEGIN SOLUTION
  View result = view;
  result.offset += start * view.strides[dim];
  result.shape[dim] = (end - start + step - 1) / step;
  result.strides[dim] *= step;
  return result;
  // END SOLUTION
}

View expand(const View& view, const Numbers& shape) {
  // BEGIN SOLUTION
  View result{shape, Numbers(shape.size(), 0), view.offset};
  const std::size_t added = shape.size() - view.shape.size();
  for (std::size_t dim = 0; dim < view.shape.size(); ++dim)
    if (view.shape[dim] != 1) result.strides[added + dim] = view.strides[dim];
  return result;
  // END SOLUTION
}

std::optional<View> reshape(const View& view, const Numbers& shape) {
  // BEGIN SOLUTION
  // The runs are the longest stretches of dimensions whose elements are evenly spaced.
  struct Run {
    std::int64_t length;
    std::int64_t stride;
  };
  std::vector<Run> runs;
  for (std::size_t dim = 0; dim < view.shape.size(); ++dim) {
    const Run own{view.shape[dim], view.strides[dim]};
    if (own.length == 1) continue;
    if (!runs.empty() && runs.back().stride == own.length * own.stride) {
      runs.back() = {runs.back().length * own.length, own.stride};
    } else {
      runs.push_back(own);
    }
  }

  View result{shape, Numbers(shape.size()), view.offset};
  for (std::size_t dim = shape.size(); dim-- > 0;) {
    if (shape[dim] == 1) continue;
    Run& run = runs.back();
    if (run.length % shape[dim] != 0) return std::nullopt;
    result.strides[dim] = run.stride;
    run = {run.length / shape[dim], run.stride * shape[dim]};
    if (run.length == 1) runs.pop_back();
  }
  return result;
  // END SOLUTION
}
