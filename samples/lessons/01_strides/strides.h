#pragma once

#include <optional>

#include "grading/lesson.h"

using Numbers = std::vector<std::int64_t>;

/// Says where the elements of an array lie in flat memory. Strides and offset count elements, and
/// not bytes. The stride of a dimension of size 1 is never used, so it may be anything.
struct View {
  Numbers shape;    // every size is at least 1, and a single number has no dimensions
  Numbers strides;  // for each dimension, how far apart neighbours lie
  std::int64_t offset = 0;
};

// The arguments of these functions are always valid.

/// The view of a new array, which starts at 0 and lies in row-major order without gaps.
View contiguous(const Numbers& shape);

/// Where an element lies in memory. `element` counts the view's own elements in row-major order.
std::int64_t address(const View& view, std::int64_t element);

/// The result's dimension i is dimension `order[i]` of `view`. So {1, 0} transposes a matrix.
View permute(const View& view, const Numbers& order);

/// Keeps the indices start, start + step, ... of dimension `dim`, as long as they are below `end`.
/// 0 <= start < end <= the size of that dimension, and step >= 1.
View slice(const View& view, int dim, std::int64_t start, std::int64_t end, std::int64_t step);

/// Broadcasts to `shape`, which may have more dimensions, in front. Each size of `view` is 1 or
/// equals the size that it is lined up with.
View expand(const View& view, const Numbers& shape);

/// The same elements in the same row-major order with another shape, which has as many elements.
/// Returns std::nullopt if, and only if, no strides can express that.
std::optional<View> reshape(const View& view, const Numbers& shape);
