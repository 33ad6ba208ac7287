#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "shardgrad/core/check.h"
#include "shardgrad/core/half.h"
#include "shardgrad/core/storage.h"

namespace shardgrad::detail {

/// A strided window on a storage. Copies share the storage, and the view methods move no data.
/// Those methods trust their arguments: ops check what users pass.
class Array {
 public:
  Array() = default;
  /// Allocates contiguous, uninitialised elements.
  Array(const Shape& shape, DType dtype, Device device);
  /// The same without memory, until `storage().acquire()`. Reading it throws `absence`.
  static Array released(const Shape& shape, DType dtype, Device device, std::string absence,
                        std::shared_ptr<std::byte> borrowed = nullptr);
  /// A contiguous array's memory under a storage of its own, which starts released.
  Array window(std::string absence) const;
  /// Makes this array, which fills its storage, and all its views stand for the memory of `other`.
  void move_onto(const Array& other) const { storage_->borrow(other.memory()); }

  bool defined() const { return storage_ != nullptr; }
  const Shape& shape() const { return shape_; }
  const Shape& strides() const { return strides_; }
  std::int64_t size(std::int64_t dim) const { return shape_[dim]; }
  std::int64_t stride(std::int64_t dim) const { return strides_[dim]; }
  /// Of the first element in the storage.
  std::int64_t offset() const { return offset_; }
  std::int64_t dim() const { return shape_.size(); }
  std::int64_t numel() const { return shape_.numel(); }
  std::int64_t nbytes() const { return numel() * element_size(dtype_); }
  DType dtype() const { return dtype_; }
  Device device() const { return storage_->device(); }
  Storage& storage() const { return *storage_; }
  std::weak_ptr<Storage> weak_storage() const { return storage_; }

  bool is_contiguous() const;
  /// Whether several indices lead to one element, as after `expand`.
  bool repeats_elements() const;
  /// Whether both are exactly the same elements in the same order.
  bool same_view(const Array& other) const;
  /// Whether another array has the same storage.
  bool shared() const { return storage_.use_count() > 1; }
  /// Whether nothing else can see these elements, so that they may be overwritten.
  bool sole_owner() const {
    return !shared() && nbytes() == storage_->bytes() && !storage_->borrowed();
  }

  template <class T>
  T* data() const {
    check(dtype_ == dtype_of<T>, "array: holds {}, not {}", dtype_, dtype_of<T>);
    return reinterpret_cast<T*>(bytes().data());
  }
  /// The memory of a contiguous array.
  std::span<std::byte> bytes() const {
    return {storage_->data() + offset_ * element_size(dtype_), static_cast<std::size_t>(nbytes())};
  }

  Array as_strided(const Shape& shape, const Shape& strides, std::int64_t offset = 0) const;
  /// The same elements in another shape, if strides can express that.
  std::optional<Array> try_view(const Shape& shape) const;
  Array view(const Shape& shape) const;
  Array flat() const { return view({numel()}); }
  Array permute(const Shape& order) const;
  Array transpose(std::int64_t a, std::int64_t b) const;
  Array expand(const Shape& shape) const;
  Array narrow(std::int64_t dim, std::int64_t start, std::int64_t count,
               std::int64_t step = 1) const;
  Array select(std::int64_t dim, std::int64_t index) const;
  /// The bytes of a contiguous array, as uint8.
  Array as_bytes() const;

 private:
  std::shared_ptr<std::byte> memory() const { return {storage_, bytes().data()}; }

  std::shared_ptr<Storage> storage_;
  Shape shape_;
  Shape strides_;            // in elements, never negative
  std::int64_t offset_ = 0;  // in elements
  DType dtype_ = float32;
};

}  // namespace shardgrad::detail
