#include "shardgrad/autograd/tensor_impl.h"

namespace shardgrad {

void* Tensor::address(DType expected) const {
  detail::check(expected == dtype(), "data_ptr: the tensor holds {}, not {}", dtype(), expected);
  return detail::array_of(*this).bytes().data();
}

}  // namespace shardgrad
