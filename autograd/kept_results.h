#pragma once

#include <vector>

#include "shardgrad/autograd/tensor_impl.h"

// A selective `checkpoint` keeps what its costly ops made: products, attention, convolutions and
// sums over ranks. When the function runs again, those ops record themselves as usual, but take
// their results from here in the same order, and compute nothing.
namespace shardgrad::detail {

class KeptResults {
 public:
  /// The memory for the next result. The first run gets new memory, which is kept, and the second
  /// run gets that same memory with the result in it.
  Array next(const Shape& shape, DType dtype, Device device);
  /// Frees the latest result, for when only another kept op reads it. That op computes nothing in
  /// the second run, so uninitialised memory can stand in for the result there.
  void forget(const Array& result);

  /// Begins the second run. Returns false if the results cannot be used: an earlier replay took
  /// them, or the program may have written to one.
  bool start_replay();
  bool is_replaying() const { return replaying_; }
  /// Throws unless the second run has taken every result.
  void finish_replay() const;

 private:
  struct Result {
    Shape shape;
    DType dtype;
    Array array;
  };
  std::vector<Result> results_;
  std::size_t taken_ = 0;
  bool replaying_ = false;
};

/// Gives a costly op the memory for its results, inside a selective checkpoint or outside one.
class ResultKeeper {
 public:
  explicit ResultKeeper(const autograd::Op& op) : kept_(Access::kept_results(op)) {}

  Array allocate(const Shape& shape, DType dtype, Device device) const {
    return kept_ != nullptr ? kept_->next(shape, dtype, device) : Array(shape, dtype, device);
  }
  /// False if the memory from `allocate` holds the results already.
  bool must_compute() const { return kept_ == nullptr || !kept_->is_replaying(); }

 private:
  KeptResults* kept_;
};

inline void forget_result(const Tensor& result) {
  if (modes().kept != nullptr) modes().kept->forget(held_array(result));
}

}  // namespace shardgrad::detail
