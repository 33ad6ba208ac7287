#include <algorithm>
#include <array>
#include <atomic>
#include <limits>
#include <numeric>
#include <utility>
#include <vector>

#include "shardgrad/kernels/cpu/cpu.h"
#include "shardgrad/kernels/cpu/parallel.h"
#include "shardgrad/kernels/cpu/rows.h"
#include "shardgrad/kernels/cpu/simd.h"
#include "shardgrad/kernels/square_bins.h"

namespace shardgrad::kernels::cpu {
namespace {

constexpr std::int64_t block = 2048;

/// Sums each `chunk` of the n terms of [outer, n, inner] into [outer, chunks, inner].
template <class T>
void sum_chunks(const Array& x, std::int64_t chunk, std::int64_t chunks, const Sink& out) {
  const std::int64_t n = x.size(1);
  const std::int64_t inner = x.size(2);
  const std::int64_t columns = ceil_div(inner, block);
  const Strand source(x);
  const Strand target(out.array);
  const std::int64_t cost = std::min(n, chunk) * std::min(inner, block);
  parallel_for(x.size(0) * chunks * columns, cost, [&](std::int64_t begin, std::int64_t end) {
    alignas(64) std::array<T, block> buffer;
    alignas(64) std::array<T, block> totals;
    T* total = totals.data();
    for (std::int64_t task = begin; task < end; ++task) {
      const std::int64_t row = task / columns;
      const std::int64_t column = task % columns * block;
      const std::int64_t width = std::min(block, inner - column);
      const std::int64_t first = row % chunks * chunk;
      const std::int64_t terms = std::min(chunk, n - first);
      const Strand start = source + ((row / chunks * n + first) * inner + column);
      if (inner == 1) {
        const T* values = load(start, terms, buffer.data());
        total[0] = simd_sum<T>(terms, [=](std::int64_t i) { return values[i]; });
      } else {
        std::fill_n(total, width, 0);
        for (std::int64_t term = 0; term < terms; ++term) {
          const T* values = load(start + term * inner, width, buffer.data());
          simd_for<T>(width, [=](std::int64_t i) { total[i] += values[i]; });
        }
      }
      store(total, width, target + (row * inner + column), out.accumulate);
    }
  });
}

template <class T>
std::int64_t place_of_best(const T* values, std::int64_t n, bool largest) {
  const auto term = [=](std::int64_t i) { return values[i]; };
  const T best = largest ? simd_reduce<T>(n, values[0], functor::Maximum{}, term)
                         : simd_reduce<T>(n, values[0], functor::Minimum{}, term);
  return std::find_if(values, values + n,
                      [=](T value) { return value == best || value != value; }) -
         values;
}

/// A value stays beside its place, so that sorting does not jump around in memory.
template <class T>
using Ranking = std::vector<std::pair<T, std::int64_t>>;

template <class T>
void rank_best(const T* values, bool largest, std::int64_t k, Ranking<T>& ranking) {
  const auto greater = [](T a, T b) { return a > b || (a != a && b == b); };
  const auto before = [&](const auto& a, const auto& b) {
    if (greater(a.first, b.first)) return largest;
    return greater(b.first, a.first) ? !largest : a.second < b.second;
  };
  for (std::int64_t i = 0; i < std::ssize(ranking); ++i) ranking[i] = {values[i], i};
  // A heap of the k best is quicker only while k is small.
  if (8 * k > std::ssize(ranking)) return std::sort(ranking.begin(), ranking.end(), before);
  std::partial_sort(ranking.begin(), ranking.begin() + k, ranking.end(), before);
}

template <class T>
void bin_squares(const Strand& elements, std::int64_t n, std::int64_t* shared_bins) {
  std::array<std::uint64_t, SquareBins::count> bins{};
  alignas(64) std::array<T, block> buffer;
  for (std::int64_t done = 0; done < n; done += block) {
    const std::int64_t count = std::min(block, n - done);
    const T* values = load(elements + done, count, buffer.data());
    const auto add = [&](std::int64_t first, std::int64_t size) {
      const auto term = SquareBins::term_of(size, [=](int i) { return double{values[first + i]}; });
      bins[term.bin] += term.units;
    };
    const std::int64_t rest = count % SquareBins::group;
    for (std::int64_t i = 0; i < count - rest; i += SquareBins::group) add(i, SquareBins::group);
    add(count - rest, rest);
  }
  for (int bin = 0; bin < SquareBins::count; ++bin) {
    if (bins[bin] != 0) std::atomic_ref(shared_bins[bin]) += static_cast<std::int64_t>(bins[bin]);
  }
}

}  // namespace

void run(const Sum& kernel) {
  // A tree of short sums: the rounding error grows with the logarithm of n.
  const Array& x = kernel.x;
  const std::int64_t chunk = x.size(2) == 1 ? block : 128;
  const std::int64_t chunks = ceil_div(x.size(1), chunk);
  with_compute_type(std::max(x.dtype(), kernel.out.array.dtype()), [&]<class T>() {
    if (chunks <= 1) {
      sum_chunks<T>(x, chunk, 1, kernel.out);
      return;
    }
    const Array partial({x.size(0), chunks, x.size(2)}, dtype_of<T>, x.device());
    sum_chunks<T>(x, chunk, chunks, {partial});
    run(Sum{partial, kernel.out});
  });
}

void run(const SumOfSquares& kernel) {
  const auto length = [&](std::int64_t item) { return kernel.arrays[item].numel(); };
  std::int64_t blocks = 0;
  for (const Array& array : kernel.arrays) blocks += ceil_div(array.numel(), block);
  std::vector<double> partial(blocks);
  parallel_for_blocks(
      std::ssize(kernel.arrays), block, length, [&](auto item, auto first, auto n, auto number) {
        const auto add_up = [&]<class T>() {
          alignas(64) std::array<T, block> buffer;
          const T* values = load(Strand(kernel.arrays[item]) + first, n, buffer.data());
          partial[number] = simd_sum<T>(n, [=](std::int64_t i) { return values[i] * values[i]; });
        };
        with_real(kernel.arrays[item].dtype(), add_up);
        if (std::isinf(partial[number]))
          with_real(float64, add_up);  // the squares may overflow a float and still fit a double
      });
  *kernel.total.data<double>() += std::accumulate(partial.begin(), partial.end(), 0.0);
}

void run(const BinSquares& kernel) {
  const auto length = [&](std::int64_t item) { return kernel.arrays[item].numel(); };
  parallel_for_blocks(std::ssize(kernel.arrays), 32 * block, length,
                      [&](auto item, auto first, auto n, auto /*number*/) {
                        const Array& array = kernel.arrays[item];
                        with_real(array.dtype(), [&]<class T>() {
                          bin_squares<T>(Strand(array) + first, n,
                                         kernel.bins.data<std::int64_t>());
                        });
                      });
}

void run(const Scale& kernel) {
  const double factor = *kernel.factor.data<double>();
  if (factor == 1) return;
  const auto length = [&](std::int64_t item) { return kernel.arrays[item].numel(); };
  parallel_for_blocks(
      std::ssize(kernel.arrays), block, length,
      [&](auto item, auto first, auto n, auto /*number*/) {
        with_real(kernel.arrays[item].dtype(), [&]<class T>() {
          alignas(64) std::array<T, block> buffer;
          const Strand elements = Strand(kernel.arrays[item]) + first;
          T* values = load(elements, n, buffer.data());
          simd_for<T>(n, [=, by = static_cast<T>(factor)](std::int64_t i) { values[i] *= by; });
          store(values, n, elements);
        });
      });
}

void run(const TopK& kernel) {
  const std::int64_t n = kernel.x.size(1);
  const std::int64_t k = kernel.indices.size(1);
  auto* indices = kernel.indices.data<std::int64_t>();
  const bool single = k == 1 && (kernel.largest || kernel.nan_wins);
  with_compute_type(kernel.x.dtype(), [&]<class T>() {
    parallel_for(kernel.x.size(0), n, [&](std::int64_t begin, std::int64_t end) {
      Rows<T> x(kernel.x, n);
      Ranking<T> ranking(single ? 0 : n);
      for (std::int64_t row = begin; row < end; ++row) {
        if (single) {
          indices[row] = place_of_best(x.read(row), n, kernel.largest);
        } else {
          rank_best(x.read(row), kernel.largest, k, ranking);
          for (std::int64_t i = 0; i < k; ++i) indices[row * k + i] = ranking[i].second;
        }
      }
    });
  });
}

}  // namespace shardgrad::kernels::cpu
