#include "shardgrad/autograd/anomaly.h"

#include "shardgrad/kernels/launch.h"

namespace shardgrad::detail {

Anomaly find_anomaly(const Array& array) {
  if (!array.defined() || !is_floating_point(array.dtype()) || !array.storage().resident())
    return Anomaly::none;
  const auto any = [&](kernels::functor::Any comparison, const kernels::Operand& other) {
    const Array matches(array.shape(), boolean, array.device());
    const Array count({}, int64, array.device());
    kernels::map(comparison, {array, other}, matches);
    kernels::sum_into(matches, {count});
    return *kernels::move_to(count, cpu).data<std::int64_t>() > 0;
  };
  constexpr double infinity = kernels::math::infinity<double>;
  if (any(kernels::functor::NotEqual{}, array)) return Anomaly::nan;
  const bool infinite = any(kernels::functor::Equal{}, Scalar(infinity)) ||
                        any(kernels::functor::Equal{}, Scalar(-infinity));
  return infinite ? Anomaly::infinity : Anomaly::none;
}

}  // namespace shardgrad::detail
