#include "shardgrad/kernels/cpu/rows.h"

#include <algorithm>

#include "shardgrad/kernels/cpu/simd.h"

namespace shardgrad::kernels::cpu {

using detail::convert;

template <class T>
void copy_in(const Strand& from, std::int64_t n, T* to) {
  detail::with_type(from.dtype, [&]<class Stored>() {
    // GCC vectorises loads of bytes but not of bools.
    using Source = std::conditional_t<std::is_same_v<Stored, bool>, std::uint8_t, Stored>;
    const auto* source = reinterpret_cast<const Source*>(from.data);
    if (from.stride == 1) {
      simd_for<T>(n, [=](std::int64_t i) { convert(source[i], to[i]); });
    } else if (from.stride == 0 && n > 0) {
      T value{};
      convert(*source, value);
      simd_for<T>(n, [=](std::int64_t i) { to[i] = value; });
    } else {
      for (std::int64_t i = 0; i < n; ++i) convert(source[i * from.stride], to[i]);
    }
  });
}

template <class T>
void copy_out(const T* from, std::int64_t n, const Strand& to, bool accumulate) {
  detail::with_type(to.dtype, [&]<class Stored>() {
    auto* target = reinterpret_cast<Stored*>(to.data);
    const auto add = [](T value, Stored& element) {
      T old;
      convert(element, old);
      convert(old + value, element);
    };
    if (to.stride != 1) {
      for (std::int64_t i = 0; i < n; ++i) {
        accumulate ? add(from[i], target[i * to.stride]) : convert(from[i], target[i * to.stride]);
      }
    } else if (accumulate) {
      simd_for<T>(n, [=](std::int64_t i) { add(from[i], target[i]); });
    } else {
      simd_for<T>(n, [=](std::int64_t i) { convert(from[i], target[i]); });
    }
  });
}

template void copy_in(const Strand&, std::int64_t, float*);
template void copy_in(const Strand&, std::int64_t, double*);
template void copy_in(const Strand&, std::int64_t, std::int64_t*);
template void copy_out(const float*, std::int64_t, const Strand&, bool);
template void copy_out(const double*, std::int64_t, const Strand&, bool);
template void copy_out(const std::int64_t*, std::int64_t, const Strand&, bool);

}  // namespace shardgrad::kernels::cpu
