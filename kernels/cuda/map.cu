#include <array>
#include <concepts>
#include <utility>

#include "shardgrad/kernels/cuda/threads.cuh"

// One kernel for each compute type serves every elementwise function. It picks the function at run
// time, which is cheap because all threads take the same branch.
namespace shardgrad::kernels::cuda {
namespace {

constexpr int most_inputs = 3;
constexpr int output = most_inputs;  // its place among the operands
constexpr int operands = most_inputs + 1;

struct Loop {
  std::int64_t size;
  std::int64_t strides[operands];
};

/// The loops that visit every element, innermost first. Dimensions that every operand crosses
/// evenly are merged, so contiguous arrays need a single loop, and no division.
struct Layout {
  Elements arrays[operands];  // null for numbers
  Loop loops[Shape::max_dims];
  int depth;

  __device__ __forceinline__ Pack<std::int64_t, operands> offsets(std::int64_t element) const {
    Pack<std::int64_t, operands> sums{};
#pragma unroll 1
    for (int level = 0; level < depth; ++level) {
      const Loop& loop = loops[level];
      std::int64_t index = element;
      if (level + 1 < depth) {
        element /= loop.size;
        index -= element * loop.size;
      }
      unrolled<operands>([&](int i) { sums[i] += index * loop.strides[i]; });
    }
    return sums;
  }
};

Layout layout_of(const Map& kernel) {
  const Array& out = kernel.out;
  std::array<const Array*, operands> arrays{};
  std::ranges::transform(kernel.inputs, arrays.begin(), &Operand::array);
  arrays[output] = &out;

  Layout layout{};
  for (int i = 0; i < operands; ++i) {
    if (arrays[i] != nullptr) layout.arrays[i] = elements_of(*arrays[i]);
  }
  for (std::int64_t dim = -1; dim >= -out.dim(); --dim) {
    if (out.size(dim) == 1) continue;
    Loop loop{out.size(dim), {}};
    Loop& inner = layout.loops[std::max(layout.depth - 1, 0)];
    bool continues = layout.depth > 0;
    for (int i = 0; i < operands; ++i) {
      if (arrays[i] != nullptr && dim >= -arrays[i]->dim() && arrays[i]->size(dim) != 1)
        loop.strides[i] = arrays[i]->stride(dim);
      continues = continues && loop.strides[i] == inner.strides[i] * inner.size;
    }
    if (continues) {
      inner.size *= loop.size;
    } else {
      layout.loops[layout.depth++] = loop;
    }
  }
  return layout;
}

/// Whether, along the innermost loop, each operand is either constant or in aligned wide packs.
bool has_wide_packs(const Layout& layout) {
  const Loop& inner = layout.loops[0];
  if (inner.strides[output] != 1 || (layout.depth > 1 && inner.size % wide != 0)) return false;
  for (int i = 0; i < operands; ++i) {
    if (inner.strides[i] == 0) continue;
    const Elements array = layout.arrays[i];
    const bool is_mask = array.dtype == boolean && i != output && is_aligned(array);
    if (inner.strides[i] != 1 || !(is_mask || allow_wide(array))) return false;
    for (int level = 1; level < layout.depth; ++level) {
      if (layout.loops[level].strides[i] % wide != 0) return false;
    }
  }
  return true;
}

/// Only brief functions work on wide packs. A long one is limited by arithmetic, not memory, and
/// eight unrolled copies of it would raise the register count of the kernel that all share.
template <class F>
constexpr bool is_brief = !std::derived_from<F, functor::Long>;

template <class F, class T>
constexpr bool is_defined =
    std::invocable<F, T> || std::invocable<F, T, T> || std::invocable<F, T, T, T>;

/// Leaves the result in `x[0]`.
template <class F, class T, int Width>
__device__ __forceinline__ void apply(Pack<T, Width> (&x)[most_inputs]) {
  if constexpr (is_defined<F, T> && (Width == 1 || is_brief<F>)) {
#pragma unroll
    for (int k = 0; k < Width; ++k) {
      if constexpr (std::invocable<F, T>) {
        x[0][k] = static_cast<T>(F{}(x[0][k]));
      } else if constexpr (std::invocable<F, T, T>) {
        x[0][k] = static_cast<T>(F{}(x[0][k], x[1][k]));
      } else {
        x[0][k] = static_cast<T>(F{}(x[0][k], x[1][k], x[2][k]));
      }
    }
  }
}

template <class Inputs, int... Numbers>
__device__ __forceinline__ void apply_numbered(int function, Inputs& x,
                                               std::integer_sequence<int, Numbers...>) {
  static_cast<void>(((function == Numbers &&
                      (apply<std::variant_alternative_t<Numbers, functor::Any>>(x), true)) ||
                     ...));
}

template <class T>
struct Call {
  int function;  // its place in `functor::Any`
  T numbers[most_inputs];
};

__device__ __forceinline__ WideBits fetch_input(Elements from, std::int64_t index) {
  if (from.dtype != boolean) return fetch<float, wide>(from, index);
  const uint2 flags = *reinterpret_cast<const uint2*>(from.data + index);
  return {{flags.x, flags.y, 0, 0}, {}};
}

__device__ __forceinline__ Pack<float, wide> unpack_input(const WideBits& bits, DType dtype) {
  if (dtype != boolean) return unpack(bits, dtype);
  Pack<float, wide> pack;
  unrolled<wide>([&](int k) {
    pack[k] = ((k < 4 ? bits.low.x : bits.low.y) >> (k % 4 * 8) & 1U) != 0 ? 1.0F : 0.0F;
  });
  return pack;
}

template <class T, int Width>
__global__ void __launch_bounds__(block_size)
    map_packs(const __grid_constant__ Layout layout, const __grid_constant__ Call<T> call,
              std::int64_t first, std::int64_t packs) {
  for_each_item(packs, [&](std::int64_t pack) {
    const auto offsets = layout.offsets(first + pack * Width);
    const auto is_packed = [&](int i) { return Width > 1 && layout.loops[0].strides[i] != 0; };
    [[maybe_unused]] WideBits fetched[most_inputs]{};
    if constexpr (Width > 1) {
      unrolled<most_inputs>([&](int i) {
        if (is_packed(i)) fetched[i] = fetch_input(layout.arrays[i], offsets[i]);
      });
    }
    Pack<T, Width> x[most_inputs];
    unrolled<most_inputs>([&](int i) {
      const Elements input = layout.arrays[i];
      if (!is_packed(i)) {
        const T value = input ? read<T>(input, offsets[i]) : call.numbers[i];
        unrolled<Width>([&](int k) { x[i][k] = value; });
      } else if constexpr (Width > 1) {
        x[i] = unpack_input(fetched[i], input.dtype);
      }
    });
    apply_numbered(call.function, x,
                   std::make_integer_sequence<int, std::variant_size_v<functor::Any>>{});
    store(layout.arrays[output], offsets[output], x[0]);
  });
}

template <class T, int Width>
void map_range(Gpu& gpu, const Map& kernel, const Layout& layout, std::int64_t begin,
               std::int64_t end) {
  if (begin == end) return;
  detail::check(std::visit([]<class F>(F) { return is_defined<F, T>; }, kernel.function),
                "map: this function is not defined for {}", dtype_of<T>);
  Call<T> call{static_cast<int>(kernel.function.index()), {}};
  std::ranges::transform(kernel.inputs, call.numbers,
                         [](const Operand& input) { return input.scalar.as<T>(); });
  const std::int64_t packs = (end - begin) / Width;
  enqueue(gpu, map_packs<T, Width>, grid_for(gpu, packs), layout, call, begin, packs);
}

}  // namespace

void run(Gpu& gpu, const Map& kernel) {
  const std::int64_t count = kernel.out.numel();
  if (count == 0) return;
  DType widest = kernel.out.dtype();
  for (const Operand& input : kernel.inputs)
    widest = std::max(widest, input.array != nullptr ? input.array->dtype() : input.scalar.dtype());

  const Layout layout = layout_of(kernel);
  // Elements left over after the last wide pack take a second launch, which is not worth it for an
  // array that one block can handle.
  const bool is_wide = has_wide_packs(layout) && (count % wide == 0 || count > block_size) &&
                       std::visit([]<class F>(F) { return is_brief<F>; }, kernel.function);
  with_packs(widest, is_wide, [&]<class T, int Width>() {
    const std::int64_t tail = count / Width * Width;
    map_range<T, Width>(gpu, kernel, layout, 0, tail);
    map_range<T, 1>(gpu, kernel, layout, tail, count);
  });
}

}  // namespace shardgrad::kernels::cuda
