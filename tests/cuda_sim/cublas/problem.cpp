#include "cuda_sim/cublas/problem.h"

#include <limits>

namespace cuda_sim::cublas {
namespace {

constexpr int unsupported = CUBLAS_STATUS_NOT_SUPPORTED;

void check_layout(char name, const Layout& layout, int batch_count) {
  constexpr std::uint64_t largest = std::numeric_limits<std::int32_t>::max();
  require(layout.order == CUBLASLT_ORDER_COL || layout.order == CUBLASLT_ORDER_ROW, unsupported,
          "{} has an order that is only for integers", name);
  require(layout.rows > 0 && layout.cols > 0 && layout.rows <= largest && layout.cols <= largest,
          unsupported, "{} is {} x {}", name, layout.rows, layout.cols);
  const std::int64_t line = layout.order == CUBLASLT_ORDER_COL ? layout.rows : layout.cols;
  require(layout.ld >= line, "{} has leading dimension {}, but needs at least {}", name, layout.ld,
          line);
  require(layout.batch_count > 0 && layout.batch_count == batch_count,
          "{} has batch count {}, but D has {}", name, layout.batch_count, batch_count);
  require(layout.batch_stride >= 0, unsupported, "{} has a negative batch stride", name);
}

void check_types(const Problem& problem) {
  const std::uint32_t input = problem.a.type;
  const std::uint32_t output = problem.d.type;
  require(problem.b.type == input, unsupported, "A and B differ in type");
  require(problem.c.type == output, unsupported, "C and D differ in type");
  require(input != CUDA_R_16BF || compute_capability() >= 80, CUBLAS_STATUS_ARCH_MISMATCH,
          "the device has no bfloat16");
  const bool narrow = input == CUDA_R_16F || input == CUDA_R_16BF;
  bool listed = false;
  switch (problem.description.compute_type) {
    case CUBLAS_COMPUTE_32F:
    case CUBLAS_COMPUTE_32F_PEDANTIC:
      listed = (narrow || input == CUDA_R_32F) && (output == input || output == CUDA_R_32F);
      break;
    case CUBLAS_COMPUTE_32F_FAST_TF32:
      listed = input == CUDA_R_32F && output == input;
      break;
    case CUBLAS_COMPUTE_64F:
    case CUBLAS_COMPUTE_64F_PEDANTIC:
      listed = input == CUDA_R_64F && output == input;
      break;
    default:
      break;
  }
  const int scale = input == CUDA_R_64F ? CUDA_R_64F : CUDA_R_32F;
  require(listed && problem.description.scale_type == scale, unsupported,
          "compute type {} with scale type {} does not take type {} to type {}",
          problem.description.compute_type, problem.description.scale_type, input, output);
}

void find_sizes(Problem& problem) {
  const auto shape = [](const Layout& layout, std::int32_t operation) {
    require(operation == CUBLAS_OP_N || operation == CUBLAS_OP_T || operation == CUBLAS_OP_C,
            "{} is not a transposition", operation);
    return operation == CUBLAS_OP_N ? std::pair(layout.rows, layout.cols)
                                    : std::pair(layout.cols, layout.rows);
  };
  const auto [m, k] = shape(problem.a, problem.description.transpose_a);
  const auto [b_rows, n] = shape(problem.b, problem.description.transpose_b);
  require(k == b_rows, "op(A) is {} x {}, but op(B) is {} x {}", m, k, b_rows, n);
  for (const Layout& result : {problem.c, problem.d}) {
    require(result.rows == m && result.cols == n, "C and D must be {} x {}, not {} x {}", m, n,
            result.rows, result.cols);
  }
  problem.m = m;
  problem.n = n;
  problem.k = k;
}

Epilogue decode(std::uint32_t epilogue) {
  switch (epilogue) {
    case CUBLASLT_EPILOGUE_DEFAULT:
      return {};
    case CUBLASLT_EPILOGUE_BIAS:
      return {.adds_bias = true};
    case CUBLASLT_EPILOGUE_RELU:
      return {.relu = true};
    case CUBLASLT_EPILOGUE_RELU_BIAS:
      return {.adds_bias = true, .relu = true};
    case CUBLASLT_EPILOGUE_GELU:
      return {.gelu = true};
    case CUBLASLT_EPILOGUE_GELU_BIAS:
      return {.adds_bias = true, .gelu = true};
    case CUBLASLT_EPILOGUE_GELU_AUX:
      return {.gelu = true, .writes_aux = true};
    case CUBLASLT_EPILOGUE_GELU_AUX_BIAS:
      return {.adds_bias = true, .gelu = true, .writes_aux = true};
    case CUBLASLT_EPILOGUE_DGELU:
      return {.gelu_gradient = true};
    case CUBLASLT_EPILOGUE_DGELU_BGRAD:
      return {.gelu_gradient = true, .sum = Epilogue::Sum::d};
    case CUBLASLT_EPILOGUE_BGRADA:
      return {.sum = Epilogue::Sum::a};
    case CUBLASLT_EPILOGUE_BGRADB:
      return {.sum = Epilogue::Sum::b};
    default:
      throw Violation(unsupported,
                      fmt::format("epilogue {} is unknown or not simulated", epilogue));
  }
}

void check_epilogue(const Problem& problem) {
  const Description& description = problem.description;
  const Epilogue& epilogue = problem.epilogue;
  if (epilogue.has_bias() || epilogue.has_aux()) {
    require(problem.d.order == CUBLASLT_ORDER_COL, unsupported,
            "a row-ordered D takes no bias or auxiliary buffer");
  }
  for (const std::int32_t type : {description.bias_type, description.aux_type}) {
    require(type == -1 || type == static_cast<std::int32_t>(problem.d.type),
            "the bias and the auxiliary buffer must have D's type");
  }
  require(epilogue.sum != Epilogue::Sum::a ||
              (description.transpose_a == CUBLAS_OP_N && problem.a.order == CUBLASLT_ORDER_COL),
          unsupported, "BGRADA needs A column-ordered and not transposed");
  require(epilogue.sum != Epilogue::Sum::b ||
              (description.transpose_b != CUBLAS_OP_N && problem.b.order == CUBLASLT_ORDER_COL),
          unsupported, "BGRADB needs B column-ordered and transposed");
  require(description.bias_batch_stride == 0 || description.bias != nullptr,
          "a bias batch stride needs a bias pointer");
  require(description.bias_batch_stride >= 0 && description.aux_batch_stride >= 0, unsupported,
          "a batch stride is negative");
  if (epilogue.has_aux()) {
    require(description.aux != nullptr, "the epilogue needs an auxiliary pointer");
    require(description.aux_ld % 8 == 0 && description.aux_ld >= problem.m,
            "the auxiliary leading dimension {} must be a multiple of 8 and at least {}",
            description.aux_ld, problem.m);
    require(description.aux_batch_stride % 8 == 0,
            "the auxiliary batch stride must be a multiple of 8");
  } else if (epilogue.gelu || epilogue.relu) {
    require(description.aux == nullptr, "an auxiliary pointer needs an _AUX epilogue");
  }
}

}  // namespace

Problem make_problem(const Description& description, const Layout& a, const Layout& b,
                     const Layout& c, const Layout& d) {
  Problem problem{description, a, b, c, d, decode(description.epilogue)};
  check_layout('A', a, d.batch_count);
  check_layout('B', b, d.batch_count);
  check_layout('C', c, d.batch_count);
  check_layout('D', d, d.batch_count);
  require(c.order == d.order, unsupported, "C and D differ in order");
  require(d.batch_count == 1 || d.batch_stride > 0, "every batch of D is in the same place");
  require(description.pointer_mode == CUBLASLT_POINTER_MODE_HOST ||
              description.pointer_mode == CUBLASLT_POINTER_MODE_DEVICE,
          unsupported, "vectors of alpha are not simulated");
  check_types(problem);
  find_sizes(problem);
  check_epilogue(problem);

  problem.bias = problem.aux = d;
  problem.bias.rows = problem.epilogue.sum == Epilogue::Sum::b ? problem.n : problem.m;
  problem.bias.cols = 1;
  problem.bias.batch_stride = description.bias_batch_stride;
  problem.aux.ld = description.aux_ld;
  problem.aux.batch_stride = description.aux_batch_stride;
  return problem;
}

}  // namespace cuda_sim::cublas
