#include "shardgrad/kernels/cpu/few_rows_matmul.h"

#include "shardgrad/kernels/cpu/parallel.h"
#include "shardgrad/kernels/cpu/rows.h"
#include "shardgrad/kernels/cpu/simd.h"

// Each thread reads its part of the weight once, from front to back, and widens it in registers.
namespace shardgrad::kernels::cpu {
namespace {

constexpr std::int64_t most_rows = 4;
constexpr std::int64_t columns_at_once = 64;

template <class Stored>
float dot(const float* x, const Stored* weights, std::int64_t n) {
  // The hardware's own prefetching stops at the end of each page.
  constexpr std::int64_t bytes_ahead = 4096;
  const auto* ahead = reinterpret_cast<const char*>(weights) + bytes_ahead;
  for (std::size_t byte = 0; byte < n * sizeof(Stored); byte += 64)
    __builtin_prefetch(ahead + byte, 0, 2);
  return simd_sum<float>(n, [=](std::int64_t i) {
    float weight = 0;
    detail::convert(weights[i], weight);
    return x[i] * weight;
  });
}

template <class Stored>
void multiply_columns(const float* x, const Array& b, const Sink& out, const Array& bias,
                      std::int64_t first, std::int64_t count) {
  const std::int64_t rows = out.array.numel() / b.size(1);
  const std::int64_t depth = b.size(0);
  const auto* weights = reinterpret_cast<const Stored*>(b.bytes().data());
  std::array<float, columns_at_once> biases{};
  if (bias.defined()) copy_in(Strand(bias) + first, count, biases.data());
  std::array<std::array<float, columns_at_once>, most_rows> sums;
  for (std::int64_t j = 0; j < count; ++j) {
    for (std::int64_t i = 0; i < rows; ++i)
      sums[i][j] = biases[j] + dot(x + i * depth, weights + (first + j) * b.stride(1), depth);
  }
  for (std::int64_t i = 0; i < rows; ++i)
    copy_out(sums[i].data(), count, Strand(out.array) + (i * b.size(1) + first), out.accumulate);
}

}  // namespace

bool has_few_rows(const Array& a, const Array& b) {
  return a.dim() == 2 && a.size(0) <= most_rows && b.stride(0) == 1 &&
         detail::compute_type(b.dtype()) == float32;
}

void few_rows_matmul(const Array& a, const Array& b, const Sink& out, const Array& bias) {
  const std::int64_t depth = b.size(0);
  const Buffer<float> x = make_buffer<float>(a.numel());
  for (std::int64_t i = 0; i < a.size(0); ++i)
    copy_in(Strand(a, a.stride(1)) + i * a.stride(0), depth, x.get() + i * depth);
  const auto multiply = b.dtype() == float32    ? multiply_columns<float>
                        : b.dtype() == bfloat16 ? multiply_columns<detail::BFloat16>
                                                : multiply_columns<detail::Float16>;
  parallel_for(b.size(1), depth / 2, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t first = begin; first < end; first += columns_at_once)
      multiply(x.get(), b, out, bias, first, std::min(columns_at_once, end - first));
  });
}

}  // namespace shardgrad::kernels::cpu
