#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "cuda_sim/cublas/problem.h"
#include "cuda_sim/machine/memory.h"
#include "cuda_sim/machine/streams.h"

using namespace cuda_sim;
using namespace cuda_sim::cublas;

namespace {

struct Context {
  int device = 0;
};

/// The least forgiving algorithm that the heuristic may return: it relies on all it was promised.
struct Algorithm {
  std::uint64_t kind;
  std::uint64_t workspace_bytes;
  std::array<std::uint32_t, 6> alignments;
  std::uint64_t stride_alignment;
};
static_assert(sizeof(Algorithm) <= sizeof(cublasLtMatmulAlgo_t));

constexpr std::uint64_t workspace_used = 4096;
constexpr std::size_t workspace_alignment = 256;

std::uint32_t alignment_up_to_16(std::uint64_t bits) { return 1U << std::countr_zero(bits | 16U); }

/// A hash of what an algorithm is specialised for.
std::uint64_t kind_of(const Problem& problem) {
  const Description& description = problem.description;
  std::uint64_t hash = 1;
  for (const std::int64_t part : std::initializer_list<std::int64_t>{
           description.compute_type, description.transpose_a, description.transpose_b,
           description.epilogue, problem.a.type, problem.d.type}) {
    hash = hash * 1021 + part;
  }
  return hash;
}

std::uint32_t stride_alignment(const Problem& problem) {
  std::uint64_t bits = 0;
  for (const Layout& layout : {problem.a, problem.b, problem.c, problem.d}) {
    bits |= (layout.ld | layout.batch_stride) * layout.element_size();
  }
  return alignment_up_to_16(bits);
}

bool has_algorithm(const Problem& problem) {
  return problem.description.epilogue == CUBLASLT_EPILOGUE_DEFAULT ||
         environment_number("CUDA_SIM_NO_EPILOGUES", 0) == 0;
}

Algorithm choose(const Problem& problem, const Preference& preference) {
  const Algorithm algorithm = {
      kind_of(problem),
      std::min(preference.workspace_bytes, workspace_used),
      {preference.alignment_a, preference.alignment_b, preference.alignment_c,
       preference.alignment_d,
       alignment_up_to_16(reinterpret_cast<std::uintptr_t>(problem.description.bias)),
       alignment_up_to_16(reinterpret_cast<std::uintptr_t>(problem.description.aux))},
      stride_alignment(problem)};
  require(std::ranges::all_of(algorithm.alignments, std::has_single_bit<std::uint32_t>),
          "an alignment is not a power of two");
  return algorithm;
}

Problem find_problem(cublasLtHandle_t handle, cublasLtMatmulDesc_t description,
                     cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b, cublasLtMatrixLayout_t c,
                     cublasLtMatrixLayout_t d) {
  require(handle != nullptr, CUBLAS_STATUS_NOT_INITIALIZED, "the handle is null");
  const int device = Handles<Context>::find(handle).device;
  require(device == current_device(), "the handle is for device {}, but device {} is current",
          device, current_device());
  using Layouts = Handles<Layout>;
  return make_problem(Handles<Description>::find(description), Layouts::find(a), Layouts::find(b),
                      Layouts::find(c), Layouts::find(d));
}

Algorithm find_algorithm(const Problem& problem, const cublasLtMatmulAlgo_t* given) {
  require(has_algorithm(problem), CUBLAS_STATUS_NOT_SUPPORTED, "no algorithm has this epilogue");
  if (given == nullptr) return choose(problem, {});
  Algorithm algorithm;
  std::memcpy(&algorithm, given, sizeof(algorithm));
  require(
      algorithm.kind == kind_of(problem) && algorithm.stride_alignment <= stride_alignment(problem),
      CUBLAS_STATUS_NOT_SUPPORTED, "the algorithm was chosen for a different problem");
  return algorithm;
}

double read_scale(const Problem& problem, const void* scale) {
  return problem.description.scale_type == CUDA_R_64F ? *static_cast<const double*>(scale)
                                                      : *static_cast<const float*>(scale);
}

Footprint check_operands(const Problem& problem, const Algorithm& algorithm,
                         const Operands& operands) {
  Footprint footprint;
  const auto add = [&](const char* name, const void* data, const Layout& layout, int slot) {
    footprint.add_for(current_device(), name, data, layout.extent());
    const auto alignment = std::max<std::size_t>(algorithm.alignments[slot], layout.element_size());
    require(is_aligned(data, alignment), CUBLAS_STATUS_NOT_SUPPORTED,
            "{} ({}) lacks the alignment of {} bytes that the algorithm was chosen for", name, data,
            alignment);
  };
  add("A", operands.a, problem.a, 0);
  add("B", operands.b, problem.b, 1);
  if (operands.c != nullptr || operands.beta != 0) add("C", operands.c, problem.c, 2);
  add("D", operands.d, problem.d, 3);
  if (problem.epilogue.has_bias()) add("the bias", problem.description.bias, problem.bias, 4);
  if (problem.epilogue.has_aux()) {
    add("the auxiliary buffer", problem.description.aux, problem.aux, 5);
  }
  require(operands.d != operands.a && operands.d != operands.b, "D is also A or B");
  require(operands.c != operands.d || problem.c == problem.d, "in place, C and D need one layout");
  return footprint;
}

}  // namespace

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  return library_call(__func__, [&] {
    require(device_count() > 0, CUBLAS_STATUS_NOT_INITIALIZED, "there is no device");
    note_device_wide_call("cublasLtCreate");
    Handles<Context>::create(handle, {current_device()});
  });
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) {
  return library_call(__func__, [&] { Handles<Context>::destroy(handle); });
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle,
                                              cublasLtMatmulDesc_t description,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int requested,
                                              cublasLtMatmulHeuristicResult_t* results,
                                              int* returned) {
  return library_call(__func__, [&] {
    ++state().counters.heuristic_queries;
    require(requested > 0, "no algorithm was requested");
    non_null(returned) = 0;
    non_null(results) = {.state = CUBLAS_STATUS_NOT_SUPPORTED};
    const Problem problem = find_problem(handle, description, a, b, c, d);
    const Algorithm algorithm = choose(problem, Handles<Preference>::find(preference));
    if (!has_algorithm(problem)) {
      // The library has both ways of saying so.
      return draw() % 2 == 0 ? CUBLAS_STATUS_NOT_SUPPORTED : CUBLAS_STATUS_SUCCESS;
    }
    *results = {.workspaceSize = algorithm.workspace_bytes, .wavesCount = 1};
    std::memcpy(&results->algo, &algorithm, sizeof(algorithm));
    *returned = 1;
    return CUBLAS_STATUS_SUCCESS;
  });
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t description,
                              const void* alpha, const void* a, cublasLtMatrixLayout_t a_layout,
                              const void* b, cublasLtMatrixLayout_t b_layout, const void* beta,
                              const void* c, cublasLtMatrixLayout_t c_layout, void* d,
                              cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t* algo,
                              void* workspace, std::size_t workspace_bytes, cudaStream_t stream) {
  return library_call(__func__, [&] {
    if (state().fault != cudaSuccess) return CUBLAS_STATUS_EXECUTION_FAILED;
    const Problem problem =
        find_problem(handle, description, a_layout, b_layout, c_layout, d_layout);
    const Algorithm algorithm = find_algorithm(problem, algo);
    const int device = current_device();
    const StreamPtr target = find_stream(stream);
    require(target->device == device, CUBLAS_STATUS_EXECUTION_FAILED,
            "the stream is on device {}, but device {} is current", target->device, device);

    const bool host_scales = problem.description.pointer_mode == CUBLASLT_POINTER_MODE_HOST;
    Operands operands = {1, 1, a, b, c, d};
    if (host_scales) {
      require(alpha != nullptr && beta != nullptr && device_of(alpha) < 0 && device_of(beta) < 0,
              "alpha and beta must be on the host");
      operands.alpha = read_scale(problem, alpha);
      operands.beta = read_scale(problem, beta);
    }
    Footprint footprint = check_operands(problem, algorithm, operands);
    if (!host_scales) {
      const std::size_t size = problem.description.scale_type == CUDA_R_64F ? 8 : 4;
      footprint.add_for(device, "alpha", alpha, size);
      footprint.add_for(device, "beta", beta, size);
    }
    require(workspace_bytes >= algorithm.workspace_bytes,
            "the algorithm needs {} bytes of workspace, not {}", algorithm.workspace_bytes,
            workspace_bytes);
    if (workspace_bytes > 0) {
      footprint.add_for(device, "the workspace", workspace, workspace_bytes);
      require(is_aligned(workspace, workspace_alignment), "the workspace is misaligned");
    }

    ++state().counters.matmuls;
    enqueue(target, {"cublasLtMatmul", [=]() mutable {
                       footprint.check_live();
                       expose(reachable_from(device));
                       if (!host_scales) {
                         operands.alpha = read_scale(problem, alpha);
                         operands.beta = read_scale(problem, beta);
                       }
                       std::fill_n(static_cast<std::byte*>(workspace), algorithm.workspace_bytes,
                                   std::byte{nan_byte});
                       multiply(problem, operands);
                     }});
    return CUBLAS_STATUS_SUCCESS;
  });
}
