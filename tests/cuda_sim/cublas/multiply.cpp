#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>
#include <vector>

#include "cuda_sim/cublas/problem.h"

namespace cuda_sim::cublas {
namespace {

/// op(A) is packed in panels of this many rows, whose sums stay in registers.
constexpr std::int64_t panel_rows = 16;

/// Touches only the packed copies, so sanitizers would cost much and find nothing.
template <class Real>
__attribute__((no_sanitize("address", "undefined"))) void multiply_panel(const Real* panel,
                                                                         const Real* column,
                                                                         std::int64_t k,
                                                                         Real* result) {
  Real sums[panel_rows] = {};  // NOLINT(modernize-avoid-c-arrays): std::array would not inline
  for (std::int64_t inner = 0; inner < k; ++inner) {
#pragma GCC unroll 16
    for (std::int64_t row = 0; row < panel_rows; ++row) {
      sums[row] += panel[inner * panel_rows + row] * column[inner];
    }
  }
  std::copy_n(sums, panel_rows, result);
}

/// Keeps 10 bits of the fraction.
float round_to_tf32(float value) {
  if (!std::isfinite(value)) return value;
  return std::bit_cast<float>((std::bit_cast<std::uint32_t>(value) + 0x1000U) & ~0x1FFFU);
}

// The library's GELU is the tanh form.
constexpr double gelu_scale = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
constexpr double gelu_cubic = 0.044715;

double gelu_tanh(double x) { return std::tanh(gelu_scale * (x + gelu_cubic * x * x * x)); }
double gelu(double x) { return x * (1 + gelu_tanh(x)) / 2; }
double gelu_slope(double x) {
  const double t = gelu_tanh(x);
  return (1 + t + x * (1 - t * t) * gelu_scale * (1 + 3 * gelu_cubic * x * x)) / 2;
}

/// One matrix of a batch. `Real` is the type of the arithmetic.
template <class Input, class Output, class Real>
class Product {
 public:
  Product(const Problem& problem, const Operands& operands, std::int64_t batch)
      : problem_(problem),
        operands_(operands),
        batch_(batch),
        a_((problem.m + panel_rows - 1) / panel_rows * panel_rows * problem.k),
        b_(problem.k * problem.n),
        sums_(problem.epilogue.sum == Epilogue::Sum::none ? 0 : problem.bias.rows) {}

  void run() {
    pack();
    std::vector<Real> products(panel_rows);
    for (std::int64_t top = 0; top < problem_.m; top += panel_rows) {
      for (std::int64_t col = 0; col < problem_.n; ++col) {
        multiply_panel(&a_[top * problem_.k], &b_[col * problem_.k], problem_.k, products.data());
        for (std::int64_t row = top; row < std::min(top + panel_rows, problem_.m); ++row) {
          finish(row, col, products[row - top]);
        }
      }
    }
    for (std::size_t row = 0; row < sums_.size(); ++row) {
      store(problem_.description.bias, problem_.bias, row, 0, sums_[row]);
    }
  }

 private:
  template <class T>
  Real load(const void* data, const Layout& layout, std::int64_t row, std::int64_t col) const {
    return static_cast<Real>(static_cast<const T*>(data)[layout.index(batch_, row, col)]);
  }

  void store(void* data, const Layout& layout, std::int64_t row, std::int64_t col,
             Real value) const {
    static_cast<Output*>(data)[layout.index(batch_, row, col)] = static_cast<Output>(value);
  }

  void pack() {
    const Description& description = problem_.description;
    const bool plain_a = description.transpose_a == CUBLAS_OP_N;
    const bool plain_b = description.transpose_b == CUBLAS_OP_N;
    const std::int64_t k = problem_.k;
    for (std::int64_t inner = 0; inner < k; ++inner) {
      for (std::int64_t row = 0; row < problem_.m; ++row) {
        const Real value =
            load<Input>(operands_.a, problem_.a, plain_a ? row : inner, plain_a ? inner : row);
        a_[(row / panel_rows * k + inner) * panel_rows + row % panel_rows] = value;
        if (problem_.epilogue.sum == Epilogue::Sum::a) sums_[row] += value;
      }
      for (std::int64_t col = 0; col < problem_.n; ++col) {
        const Real value =
            load<Input>(operands_.b, problem_.b, plain_b ? inner : col, plain_b ? col : inner);
        b_[col * k + inner] = value;
        if (problem_.epilogue.sum == Epilogue::Sum::b) sums_[col] += value;
      }
    }
    if (description.compute_type == CUBLAS_COMPUTE_32F_FAST_TF32) {
      for (Real& value : a_) value = round_to_tf32(value);
      for (Real& value : b_) value = round_to_tf32(value);
    }
  }

  void finish(std::int64_t row, std::int64_t col, Real product) {
    const Description& description = problem_.description;
    const Epilogue& epilogue = problem_.epilogue;
    Real value = static_cast<Real>(operands_.alpha) * product;
    if (operands_.beta != 0) {
      value += static_cast<Real>(operands_.beta) * load<Output>(operands_.c, problem_.c, row, col);
    }
    if (epilogue.adds_bias) value += load<Output>(description.bias, problem_.bias, row, 0);
    if (epilogue.writes_aux) store(description.aux, problem_.aux, row, col, value);
    if (epilogue.relu && value < 0) value = 0;
    if (epilogue.gelu) value = gelu(value);
    if (epilogue.gelu_gradient) {
      value *= gelu_slope(load<Output>(description.aux, problem_.aux, row, col));
    }
    if (epilogue.sum == Epilogue::Sum::d) sums_[row] += value;
    store(operands_.d, problem_.d, row, col, value);
  }

  const Problem& problem_;
  const Operands& operands_;
  std::int64_t batch_;
  std::vector<Real> a_;
  std::vector<Real> b_;
  std::vector<Real> sums_;
};

template <class Input, class Real>
void multiply_as(const Problem& problem, const Operands& operands) {
  for (std::int64_t batch = 0; batch < problem.d.batch_count; ++batch) {
    if (problem.d.type == problem.a.type) {
      Product<Input, Input, Real>(problem, operands, batch).run();
    } else {
      Product<Input, Real, Real>(problem, operands, batch).run();
    }
  }
}

}  // namespace

void multiply(const Problem& problem, const Operands& operands) {
  switch (problem.a.type) {
    case CUDA_R_64F:
      return multiply_as<double, double>(problem, operands);
    case CUDA_R_32F:
      return multiply_as<float, float>(problem, operands);
    case CUDA_R_16BF:
      return multiply_as<__nv_bfloat16, float>(problem, operands);
    default:
      return multiply_as<__half, float>(problem, operands);
  }
}

}  // namespace cuda_sim::cublas
