#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "shardgrad/core/check.h"
#include "shardgrad/core/half.h"
#include "shardgrad/core/storage.h"

// An array is a tensor without autograd: a storage (a block of bytes) and a rule for finding
// elements in it. Element (i, j, ...) lies at offset + i * strides[0] + j * strides[1] + ... A
// view, such as a transpose or a slice, changes only the shape, the strides and the offset.
namespace shardgrad::detail {

/// Elements at regular distances in a storage. Copies of an array share the storage, and the view
/// methods move no data. The methods do not check their arguments: ops check what users pass.
class Array {
 public:
  Array() = default;
  /// Allocates contiguous, uninitialised elements.
  Array(const Shape& shape, DType dtype, Device device);
  /// A contiguous array that has no memory until `storage().acquire()`. Reading it before then
  /// throws an Error with the message `absence`. Given `borrowed`, it uses that memory.
  static Array released(const Shape& shape, DType dtype, Device device, std::string absence,
                        std::shared_ptr<std::byte> borrowed = nullptr);
  /// A second array over the memory of this contiguous one. It has its own storage, which starts
  /// released, so access to the memory can be granted and withdrawn without freeing anything.
  Array window(std::string absence) const;
  /// Makes this array and all its views use the memory of `other`, without copying any values. This
  /// array must cover its whole storage.
  void move_onto(const Array& other) const { storage_->borrow(other.memory()); }

  bool defined() const { return storage_ != nullptr; }
  const Shape& shape() const { return shape_; }
  const Shape& strides() const { return strides_; }
  std::int64_t size(std::int64_t dim) const { return shape_[dim]; }
  std::int64_t stride(std::int64_t dim) const { return strides_[dim]; }
  /// Where the first element lies in the storage, counted in elements.
  std::int64_t offset() const { return offset_; }
  std::int64_t dim() const { return shape_.size(); }
  std::int64_t numel() const { return shape_.numel(); }
  std::int64_t nbytes() const { return numel() * element_size(dtype_); }
  DType dtype() const { return dtype_; }
  Device device() const { return storage_->device(); }
  Storage& storage() const { return *storage_; }
  std::weak_ptr<Storage> weak_storage() const { return storage_; }

  /// Whether the elements lie in row-major order without gaps.
  bool is_contiguous() const;
  /// Whether several indices lead to one element, as after `expand`.
  bool repeats_elements() const;
  /// Whether both are exactly the same elements in the same order.
  bool same_view(const Array& other) const;
  /// Whether another array has the same storage.
  bool shared() const { return storage_.use_count() > 1; }
  /// Whether no other array can see these elements, so that they may be overwritten.
  bool sole_owner() const {
    return !shared() && nbytes() == storage_->bytes() && !storage_->borrowed();
  }

  /// The address of the first element. Throws unless `T` is the array's dtype.
  template <class T>
  T* data() const {
    check(dtype_ == dtype_of<T>, "array: holds {}, not {}", dtype_, dtype_of<T>);
    return reinterpret_cast<T*>(bytes().data());
  }
  /// The memory of a contiguous array.
  std::span<std::byte> bytes() const {
    return {storage_->data() + offset_ * element_size(dtype_), static_cast<std::size_t>(nbytes())};
  }

  /// A view with any shape and strides, which starts `offset` elements after this array does.
  Array as_strided(const Shape& shape, const Shape& strides, std::int64_t offset = 0) const;
  /// The same elements in another shape, if strides can express that.
  std::optional<Array> try_view(const Shape& shape) const;
  /// Like `try_view`, but throws if strides cannot express the shape.
  Array view(const Shape& shape) const;
  Array flat() const { return view({numel()}); }
  /// Dimension d of the view is dimension `order[d]` of this array.
  Array permute(const Shape& order) const;
  Array transpose(std::int64_t a, std::int64_t b) const;
  /// Broadcasts to `shape`. A repeated dimension gets the stride 0.
  Array expand(const Shape& shape) const;
  /// Keeps `count` indices of one dimension: start, start + step, and so on.
  Array narrow(std::int64_t dim, std::int64_t start, std::int64_t count,
               std::int64_t step = 1) const;
  /// Keeps one index of a dimension, and drops that dimension.
  Array select(std::int64_t dim, std::int64_t index) const;
  /// The bytes of a contiguous array, as uint8.
  Array as_bytes() const;

 private:
  /// A pointer to the first element, which keeps the storage alive.
  std::shared_ptr<std::byte> memory() const { return {storage_, bytes().data()}; }

  std::shared_ptr<Storage> storage_;
  Shape shape_;
  Shape strides_;            // in elements, never negative
  std::int64_t offset_ = 0;  // in elements
  DType dtype_ = float32;
};

}  // namespace shardgrad::detail
