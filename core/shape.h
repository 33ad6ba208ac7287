#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>
#include <iosfwd>
#include <string>
#include <vector>

namespace shardgrad {

/// The sizes of a tensor's dimensions, or its strides. Stored inline: making one never allocates.
class Shape {
 public:
  /// The most dimensions that a tensor can have.
  static constexpr std::int64_t max_dims = 8;

  Shape() = default;
  Shape(std::initializer_list<std::int64_t> sizes) : Shape(sizes.begin(), sizes.end()) {}
  Shape(const std::vector<std::int64_t>& sizes) : Shape(sizes.begin(), sizes.end()) {}
  template <std::input_iterator Iterator>
  Shape(Iterator first, Iterator last) {
    for (; first != last; ++first) push_back(*first);
  }

  /// The number of dimensions.
  std::int64_t size() const { return count_; }
  /// Whether there are no dimensions, as for a scalar. Its `numel()` is 1.
  bool empty() const { return count_ == 0; }
  /// The product of the sizes.
  std::int64_t numel() const {
    std::int64_t product = 1;
    for (const std::int64_t size : *this) product *= size;
    return product;
  }

  /// The size of one dimension. A negative index counts from the end; one out of range throws.
  std::int64_t& operator[](std::int64_t index) { return sizes_[position(index)]; }
  std::int64_t operator[](std::int64_t index) const { return sizes_[position(index)]; }
  ///@{
  /// Iterators over the sizes, from the first dimension to the last.
  const std::int64_t* begin() const { return sizes_.data(); }
  const std::int64_t* end() const { return sizes_.data() + count_; }
  ///@}

  /// Adds a last dimension. Throws if there are already `max_dims`.
  void push_back(std::int64_t size) {
    if (count_ == max_dims) throw_too_long();
    sizes_[count_++] = size;
  }
  /// Adds a dimension, which then stands at `index`. So -1 appends it.
  void insert(std::int64_t index, std::int64_t size);
  /// Removes a dimension. A negative index counts from the end.
  void erase(std::int64_t index);

  /// Whether both have the same sizes in the same order.
  bool operator==(const Shape& other) const { return std::ranges::equal(*this, other); }

 private:
  std::size_t position(std::int64_t index) const {
    if (index < -count_ || index >= count_) throw_out_of_range(index);
    return static_cast<std::size_t>(index < 0 ? index + count_ : index);
  }
  [[noreturn]] void throw_too_long() const;
  [[noreturn]] void throw_out_of_range(std::int64_t index) const;

  std::array<std::int64_t, max_dims> sizes_{};
  std::int64_t count_ = 0;
};

/// The dimensions that an op works on: one, a list, or `{}` for all.
struct Dims : Shape {
  /// A list of dimensions is written like a shape: `{0, 2}`.
  using Shape::Shape;
  Dims(std::int64_t dim) : Shape{dim} {}
};

/// The sizes in brackets, such as "[2, 3]".
std::string to_string(const Shape& shape);
/// Prints what `to_string` returns.
std::ostream& operator<<(std::ostream& stream, const Shape& shape);

namespace detail {

/// Turns a dimension that may count from the end into one in [0, dims).
std::int64_t wrap_dim(const char* op, std::int64_t dim, std::int64_t dims);
Shape broadcast_shapes(const char* op, const Shape& a, const Shape& b);
bool broadcasts_to(const Shape& from, const Shape& to);
Shape contiguous_strides(const Shape& shape);
/// Resolves a size of -1, and checks that the shape has `numel` elements.
Shape infer_size(const char* op, Shape shape, std::int64_t numel);
/// Refuses negative sizes, and sizes whose bytes could not be counted in 64 bits.
void check_sizes(const char* op, const Shape& shape);

constexpr std::int64_t ceil_div(std::int64_t a, std::int64_t b) { return (a + b - 1) / b; }
constexpr std::int64_t round_up(std::int64_t a, std::int64_t b) { return ceil_div(a, b) * b; }

}  // namespace detail
}  // namespace shardgrad
