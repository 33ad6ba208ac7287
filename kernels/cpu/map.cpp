#include <algorithm>
#include <array>
#include <numeric>

#include "shardgrad/kernels/cpu/cpu.h"
#include "shardgrad/kernels/cpu/parallel.h"
#include "shardgrad/kernels/cpu/rows.h"
#include "shardgrad/kernels/cpu/simd.h"

namespace shardgrad::kernels::cpu {
namespace {

constexpr std::int64_t block = 1024;  // four buffers of it fit the first-level cache
constexpr std::size_t most_inputs = 3;
constexpr std::size_t output = most_inputs;  // its place among the operands

template <class T>
using PerOperand = std::array<T, most_inputs + 1>;

/// The loops that visit every element, innermost first. Dimensions that every operand crosses
/// evenly are merged, so contiguous arrays need a single loop.
class Loops {
 public:
  explicit Loops(const Map& kernel) {
    const Array& out = kernel.out;
    PerOperand<const Array*> arrays{};
    std::ranges::transform(kernel.inputs, arrays.begin(), &Operand::array);
    arrays[output] = &out;

    for (std::int64_t dim = -1; dim >= -out.dim(); --dim) {
      if (out.size(dim) == 1) continue;
      Loop loop{out.size(dim), {}};
      std::ranges::transform(arrays, loop.strides.begin(), [&](const Array* array) {
        const bool moves = array != nullptr && dim >= -array->dim() && array->size(dim) != 1;
        return moves ? array->stride(dim) : 0;
      });
      add(loop);
    }
    if (count_ == 0) add({1, {1, 1, 1, 1}});
    for (std::size_t i = 0; i < arrays.size(); ++i) {
      if (arrays[i] != nullptr) starts_[i] = Strand(*arrays[i], loops_[0].strides[i]);
    }
  }

  /// Calls `body(strands, n)` on runs that cover elements [begin, end).
  void visit(std::int64_t begin, std::int64_t end, const auto& body) const {
    while (begin < end) {
      PerOperand<Strand> strands = starts_;
      std::int64_t rest = begin;
      for (std::size_t level = 0; rest != 0; rest /= loops_[level++].size) {
        const std::int64_t index = rest % loops_[level].size;
        for (std::size_t i = 0; i < strands.size(); ++i) {
          strands[i] = strands[i] + index * loops_[level].strides[i];
        }
      }
      const std::int64_t n =
          std::min({block, end - begin, loops_[0].size - begin % loops_[0].size});
      body(strands, n);
      begin += n;
    }
  }

 private:
  struct Loop {
    std::int64_t size;
    PerOperand<std::int64_t> strides;
  };

  void add(const Loop& outer) {
    if (count_ > 0) {
      Loop& inner = loops_[count_ - 1];
      const auto continues = [&](std::int64_t a, std::int64_t b) { return a == b * inner.size; };
      if (std::ranges::equal(outer.strides, inner.strides, continues)) {
        inner.size *= outer.size;
        return;
      }
    }
    loops_[count_++] = outer;
  }

  std::array<Loop, Shape::max_dims> loops_{};
  std::size_t count_ = 0;
  PerOperand<Strand> starts_;
};

template <class T>
using RunFunction = void (*)(std::int64_t n, const T* a, const T* b, const T* c, T* out);

template <class T, class Function>
void apply(std::int64_t n, const T* a, const T* b, const T* c, T* out) {
  constexpr Function function;
  if constexpr (std::invocable<Function, T>) {
    simd_for<T>(n, [=](std::int64_t i) { out[i] = static_cast<T>(function(a[i])); });
  } else if constexpr (std::invocable<Function, T, T>) {
    simd_for<T>(n, [=](std::int64_t i) { out[i] = static_cast<T>(function(a[i], b[i])); });
  } else if constexpr (std::invocable<Function, T, T, T>) {
    simd_for<T>(n, [=](std::int64_t i) { out[i] = static_cast<T>(function(a[i], b[i], c[i])); });
  } else {
    detail::fail("map: this function is not defined for {}", dtype_of<T>);
  }
}

template <class T>
void map_range(const Map& kernel, const Loops& loops, std::int64_t begin, std::int64_t end) {
  const RunFunction<T> function =
      std::visit([]<class F>(F) { return &apply<T, F>; }, kernel.function);
  const std::span inputs(kernel.inputs);
  alignas(64) PerOperand<std::array<T, block>> buffers;
  PerOperand<const T*> values{};
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].array != nullptr) continue;
    std::fill_n(buffers[i].begin(), std::min(block, end - begin),
                inputs[i].scalar.template as<T>());
    values[i] = buffers[i].data();
  }

  loops.visit(begin, end, [&](const PerOperand<Strand>& strands, std::int64_t n) {
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      if (inputs[i].array != nullptr) values[i] = load(strands[i], n, buffers[i].data());
    }
    if (std::holds_alternative<functor::Copy>(kernel.function)) {
      store(values[0], n, strands[output]);
      return;
    }
    T* result = strands[output].direct_or(buffers[output].data());
    function(n, values[0], values[1], values[2], result);
    store(result, n, strands[output]);
  });
}

}  // namespace

void run(const Map& kernel) {
  const Loops loops(kernel);
  DType widest = kernel.out.dtype();
  for (const Operand& input : kernel.inputs) {
    widest = std::max(widest, input.array != nullptr ? input.array->dtype() : input.scalar.dtype());
  }
  // Threads split at whole blocks, so their number does not change what falls in a scalar tail.
  const std::int64_t count = kernel.out.numel();
  with_compute_type(widest, [&]<class T>() {
    parallel_for(ceil_div(count, block), block, [&](std::int64_t begin, std::int64_t end) {
      map_range<T>(kernel, loops, begin * block, std::min(end * block, count));
    });
  });
}

}  // namespace shardgrad::kernels::cpu
