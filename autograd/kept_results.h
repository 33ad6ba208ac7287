#pragma once

#include <vector>

#include "shardgrad/autograd/tensor_impl.h"

// A selective `checkpoint` keeps what its costly ops made: products, attention, convolutions and
// sums over ranks. When the function runs again, those ops record themselves as usual, but take
// their results from here in the same order, and compute nothing.
namespace shardgrad::detail {

class KeptResults {
 public:
  /// In the first run, new memory that is kept. In the second, what the first run put there.
  Array next(const Shape& shape, DType dtype, Device device);
  /// Lets go of a result that only another kept op reads. The second run gets empty memory for it.
  void forget(const Array& result);

  /// False if the results are gone, or the program may have written to one.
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

/// Where a costly op gets the memory for its results, in a checkpoint or not.
class ResultKeeper {
 public:
  explicit ResultKeeper(const autograd::Op& op) : kept_(Access::kept_results(op)) {}

  Array allocate(const Shape& shape, DType dtype, Device device) const {
    return kept_ != nullptr ? kept_->next(shape, dtype, device) : Array(shape, dtype, device);
  }
  /// False if that memory holds the results already.
  bool must_compute() const { return kept_ == nullptr || !kept_->is_replaying(); }

 private:
  KeptResults* kept_;
};

inline void forget_result(const Tensor& result) {
  if (modes().kept != nullptr) modes().kept->forget(held_array(result));
}

}  // namespace shardgrad::detail
