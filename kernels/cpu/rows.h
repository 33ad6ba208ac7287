#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <new>

#include "shardgrad/kernels/kernels.h"

// Kernels compute on contiguous runs of one type. Other dtypes and strides pass through a buffer
// that stays in cache, so no kernel is compiled per dtype.
namespace shardgrad::kernels::cpu {

using detail::ceil_div;
using detail::dtype_of;

/// Evenly spaced elements of any dtype.
struct Strand {
  std::byte* data = nullptr;
  DType dtype = float32;
  std::int64_t stride = 1;

  Strand() = default;
  explicit Strand(const Array& array, std::int64_t step = 1)
      : data(array.bytes().data()), dtype(array.dtype()), stride(step) {}

  /// The strand that starts `offset` elements further on in memory.
  Strand operator+(std::int64_t offset) const {
    Strand moved = *this;
    moved.data += offset * element_size(dtype);
    return moved;
  }
  /// The elements themselves if they are contiguous Ts, or else `buffer`.
  template <class T>
  T* direct_or(T* buffer) const {
    return dtype == dtype_of<T> && stride == 1 ? reinterpret_cast<T*>(data) : buffer;
  }
};

/// T is float, double or int64.
template <class T>
void copy_in(const Strand& from, std::int64_t n, T* to);
template <class T>
void copy_out(const T* from, std::int64_t n, const Strand& to, bool accumulate);

/// The values of a strand, converted into `buffer` only if they must be.
template <class T>
T* load(const Strand& from, std::int64_t n, T* buffer) {
  T* values = from.direct_or(buffer);
  if (values == buffer) copy_in(from, n, buffer);
  return values;
}

/// Does nothing if the values were computed in place.
template <class T>
void store(const T* values, std::int64_t n, const Strand& to, bool accumulate = false) {
  if (accumulate || to.direct_or<T>(nullptr) != values) copy_out(values, n, to, accumulate);
}

inline constexpr std::align_val_t cache_line{64};

struct FreeBuffer {
  void operator()(void* values) const { ::operator delete(values, cache_line); }
};

/// Uninitialised scratch space, aligned so that no vector straddles two cache lines.
template <class T>
using Buffer = std::unique_ptr<T[], FreeBuffer>;  // NOLINT(*-avoid-c-arrays)

template <class T>
Buffer<T> make_buffer(std::int64_t n) {
  return Buffer<T>(static_cast<T*>(::operator new(n * sizeof(T), cache_line)));
}

/// One thread's access to the rows of a contiguous array, as Ts.
template <class T>
class Rows {
 public:
  Rows(const Array& array, std::int64_t width, bool accumulate = false)
      : first_(array), width_(width), accumulate_(accumulate) {
    if (accumulate || array.dtype() != dtype_of<T>) buffer_ = make_buffer<T>(width);
  }

  /// Valid until the next call.
  const T* read(std::int64_t row) { return load(at(row), width_, buffer_.get()); }
  /// Where to compute a row before `commit`.
  T* draft(std::int64_t row) {
    return buffer_ ? buffer_.get() : at(row).template direct_or<T>(nullptr);
  }
  void commit(std::int64_t row) {
    if (buffer_) copy_out(buffer_.get(), width_, at(row), accumulate_);
  }

 private:
  Strand at(std::int64_t row) const { return first_ + row * width_; }

  Strand first_;
  std::int64_t width_;
  bool accumulate_;
  Buffer<T> buffer_;
};

/// Calls `body.template operator()<T>()` with the compute type of a floating dtype.
template <class Body>
void with_real(DType dtype, const Body& body) {
  dtype == float64 ? body.template operator()<double>() : body.template operator()<float>();
}

/// The same for any dtype.
template <class Body>
void with_compute_type(DType dtype, const Body& body) {
  is_floating_point(dtype) ? with_real(dtype, body) : body.template operator()<std::int64_t>();
}

}  // namespace shardgrad::kernels::cpu
