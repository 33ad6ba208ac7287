#pragma once

#include <cublasLt.h>

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "cuda_sim/machine/state.h"

namespace cuda_sim::cublas {

// The descriptors. Each field has its attribute's documented size and default.

struct Layout {
  std::uint32_t type = CUDA_R_32F;
  std::uint64_t rows = 0;
  std::uint64_t cols = 0;
  std::int64_t ld = 0;
  std::int32_t order = CUBLASLT_ORDER_COL;
  std::int32_t batch_count = 1;
  std::int64_t batch_stride = 0;

  bool operator==(const Layout&) const = default;
  std::int64_t index(std::int64_t batch, std::int64_t row, std::int64_t col) const {
    return batch * batch_stride + (order == CUBLASLT_ORDER_COL ? col * ld + row : row * ld + col);
  }
  std::size_t element_size() const { return type == CUDA_R_64F ? 8 : type == CUDA_R_32F ? 4 : 2; }
  /// From the first element to the end of the last.
  std::size_t extent() const {
    return (index(batch_count - 1, rows - 1, cols - 1) + 1) * element_size();
  }
};

struct Description {
  std::int32_t compute_type = CUBLAS_COMPUTE_32F;
  std::int32_t scale_type = CUDA_R_32F;
  std::int32_t pointer_mode = CUBLASLT_POINTER_MODE_HOST;
  std::int32_t transpose_a = CUBLAS_OP_N;
  std::int32_t transpose_b = CUBLAS_OP_N;
  std::uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  void* bias = nullptr;
  std::int64_t bias_batch_stride = 0;
  std::int32_t bias_type = -1;
  void* aux = nullptr;
  std::int64_t aux_ld = 0;
  std::int64_t aux_batch_stride = 0;
  std::int32_t aux_type = -1;
  std::int32_t sm_count_target = 0;
};

struct Preference {
  std::uint64_t workspace_bytes = 0;
  std::uint32_t reduction_schemes = CUBLASLT_REDUCTION_SCHEME_MASK;
  std::uint32_t alignment_a = 256;
  std::uint32_t alignment_b = 256;
  std::uint32_t alignment_c = 256;
  std::uint32_t alignment_d = 256;
};

/// The parts of an epilogue.
struct Epilogue {
  bool adds_bias = false;
  bool relu = false;
  bool gelu = false;
  bool writes_aux = false;
  bool gelu_gradient = false;
  /// The matrix whose sums go to the bias vector.
  enum class Sum : std::uint8_t { none, a, b, d } sum = Sum::none;

  bool has_bias() const { return adds_bias || sum != Sum::none; }
  bool has_aux() const { return writes_aux || gelu_gradient; }
};

/// D = epilogue(alpha op(A) op(B) + beta C), where op(A) is m x k and op(B) is k x n.
struct Problem {
  Description description;
  Layout a, b, c, d;
  Epilogue epilogue;
  /// The epilogue's vector and matrix, as layouts.
  Layout bias, aux;
  std::int64_t m = 0, n = 0, k = 0;
};

/// Throws a Violation unless the descriptors obey the library's rules.
Problem make_problem(const Description& description, const Layout& a, const Layout& b,
                     const Layout& c, const Layout& d);

struct Operands {
  double alpha = 1;
  double beta = 0;
  const void* a = nullptr;
  const void* b = nullptr;
  const void* c = nullptr;
  void* d = nullptr;
};

void multiply(const Problem& problem, const Operands& operands);

/// Runs the body of a library call, which returns a status or throws a Violation.
template <class Body>
cublasStatus_t library_call(const char* name, const Body& body) {
  const Lock lock;
  try {
    if constexpr (std::is_void_v<decltype(body())>) {
      body();
      return CUBLAS_STATUS_SUCCESS;
    } else {
      return body();
    }
  } catch (const Violation& violation) {
    report(fmt::format("{}: {}", name, violation.what()));
    return violation.status_or(CUBLAS_STATUS_INVALID_VALUE);
  }
}

}  // namespace cuda_sim::cublas
