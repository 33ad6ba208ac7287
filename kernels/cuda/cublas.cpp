#include <cublasLt.h>

#include <bit>
#include <memory>
#include <optional>

#include "shardgrad/core/cuda.h"
#include "shardgrad/core/cuda/runtime.h"
#include "shardgrad/kernels/cuda/matmul.h"
#include "shardgrad/kernels/cuda/plan_cache.h"
#include "shardgrad/kernels/matrices.h"
#include "shardgrad/kernels/same_bits.h"

// cuBLASLt is column-major, and so sees each of our matrices transposed. It is asked for
// outᵀ = bᵀ aᵀ: its A is our b, and its B our a.
namespace shardgrad::kernels::cuda {
namespace {

constexpr std::uint64_t workspace_bytes = 32 << 20;  // what NVIDIA recommends for Hopper
constexpr std::size_t plans_kept = 512;

struct Api {
  std::string soname = fmt::format("libcublasLt.so.{}", CUBLAS_VER_MAJOR);
  detail::VendorLibrary library{soname.c_str(), "cublasLtMatmul"};
  SHARDGRAD_VENDOR_FUNCTION(library, cublasLtCreate);
  SHARDGRAD_VENDOR_FUNCTION(library, cublasLtGetStatusString);
  SHARDGRAD_VENDOR_FUNCTION(library, cublasLtMatmul);
  SHARDGRAD_VENDOR_FUNCTION(library, cublasLtMatmulAlgoGetHeuristic);
  SHARDGRAD_VENDOR_FUNCTION(library, cublasLtMatmulDescCreate);
  SHARDGRAD_VENDOR_FUNCTION(library, cublasLtMatmulDescDestroy);
  SHARDGRAD_VENDOR_FUNCTION(library, cublasLtMatmulDescSetAttribute);
  SHARDGRAD_VENDOR_FUNCTION(library, cublasLtMatmulPreferenceCreate);
  SHARDGRAD_VENDOR_FUNCTION(library, cublasLtMatmulPreferenceDestroy);
  SHARDGRAD_VENDOR_FUNCTION(library, cublasLtMatmulPreferenceSetAttribute);
  SHARDGRAD_VENDOR_FUNCTION(library, cublasLtMatrixLayoutCreate);
  SHARDGRAD_VENDOR_FUNCTION(library, cublasLtMatrixLayoutDestroy);
  SHARDGRAD_VENDOR_FUNCTION(library, cublasLtMatrixLayoutSetAttribute);
};

const Api& api() {
  static const Api loaded;
  return loaded;
}

void check_cublas(cublasStatus_t status, const char* call) {
  if (status != CUBLAS_STATUS_SUCCESS)
    detail::fail("cuBLASLt: {} failed: {}", call, api().cublasLtGetStatusString(status));
}

// Attributes have exact sizes, so each call names the type that the header gives.

template <class T>
void set(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t name, T value) {
  check_cublas(api().cublasLtMatmulDescSetAttribute(operation, name,
                                                    static_cast<const void*>(&value), sizeof(T)),
               "cublasLtMatmulDescSetAttribute");
}

template <class T>
void set(cublasLtMatrixLayout_t layout, cublasLtMatrixLayoutAttribute_t name, T value) {
  check_cublas(api().cublasLtMatrixLayoutSetAttribute(layout, name, &value, sizeof(T)),
               "cublasLtMatrixLayoutSetAttribute");
}

template <class T>
void set(cublasLtMatmulPreference_t wishes, cublasLtMatmulPreferenceAttributes_t name, T value) {
  check_cublas(api().cublasLtMatmulPreferenceSetAttribute(wishes, name, &value, sizeof(T)),
               "cublasLtMatmulPreferenceSetAttribute");
}

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cublasStatus_t (*)(Handle)>;

void* address(const Array& x) { return x.defined() ? x.bytes().data() : nullptr; }

/// The largest power of two, up to the 256 that the heuristic would assume, that divides `bytes`.
std::uint32_t alignment_of(std::uintptr_t bytes) {
  // The choice of algorithm depends on the alignment, and a matrix in a strategy's flat buffer is
  // aligned to less than 256 bytes. So an exact run claims no more than 16 for any matrix.
  const std::uintptr_t most = same_bits_asked() ? 16 : 256;
  return std::uint32_t{1} << std::countr_zero(bytes | most);
}

std::uint32_t alignment_of(const void* start) {
  return alignment_of(reinterpret_cast<std::uintptr_t>(start));
}

cudaDataType_t data_type(DType dtype) {
  if (dtype == float16) return CUDA_R_16F;
  if (dtype == bfloat16) return CUDA_R_16BF;
  return dtype == float32 ? CUDA_R_32F : CUDA_R_64F;
}

cublasComputeType_t arithmetic_for(DType dtype) {
  if (dtype == float64) return CUBLAS_COMPUTE_64F;
  return dtype == float32 && shardgrad::cuda::allow_tf32() ? CUBLAS_COMPUTE_32F_FAST_TF32
                                                           : CUBLAS_COMPUTE_32F;
}

std::uint32_t epilogue_of(const Matmul& kernel) {
  if (kernel.a_row_sums.array.defined()) return CUBLASLT_EPILOGUE_BGRADB;
  const bool bias = kernel.bias.defined();
  if (kernel.activation == Epilogue::identity)
    return bias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT;
  if (kernel.activation == Epilogue::relu)
    return bias ? CUBLASLT_EPILOGUE_RELU_BIAS : CUBLASLT_EPILOGUE_RELU;
  if (kernel.pre_activation.defined())
    return bias ? CUBLASLT_EPILOGUE_GELU_AUX_BIAS : CUBLASLT_EPILOGUE_GELU_AUX;
  return bias ? CUBLASLT_EPILOGUE_GELU_BIAS : CUBLASLT_EPILOGUE_GELU;
}

/// The bias and its gradient share an attribute.
void* bias_address(const Matmul& kernel) {
  return address(kernel.bias.defined() ? kernel.bias : kernel.a_row_sums.array);
}

/// Matrices as they lie in memory, in cuBLASLt's terms.
struct Layout {
  explicit Layout(const Array& x)
      : transposed(x.size(-1) > 1 && is_column_major(x)),
        rows(x.size(transposed ? -2 : -1)),
        columns(x.size(transposed ? -1 : -2)),
        leading(columns == 1 ? rows : x.stride(transposed ? -1 : -2)),
        batch(static_cast<std::int32_t>(x.dim() == 3 ? x.size(0) : 1)),
        batch_stride(batch > 1 ? x.stride(0) : 0),
        alignment(std::min(alignment_of(address(x)),
                           alignment_of(batch_stride * element_size(x.dtype())))),
        dtype(x.dtype()) {}
  bool operator==(const Layout&) const = default;

  bool transposed;
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t leading;
  std::int32_t batch;
  std::int64_t batch_stride;
  std::uint32_t alignment;  // of every matrix in the batch
  DType dtype;
};

/// All that the choice of an algorithm depends on.
struct Problem {
  explicit Problem(const Matmul& kernel)
      : a(kernel.b),
        b(kernel.a),
        d(kernel.out.array),
        arithmetic(arithmetic_for(a.dtype)),
        epilogue(epilogue_of(kernel)),
        bias_alignment(alignment_of(bias_address(kernel))),
        auxiliary_alignment(alignment_of(address(kernel.pre_activation))) {}
  bool operator==(const Problem&) const = default;

  Layout a;
  Layout b;
  Layout d;
  cublasComputeType_t arithmetic;
  std::uint32_t epilogue;
  std::uint32_t bias_alignment;
  std::uint32_t auxiliary_alignment;
};

Owned<cublasLtMatrixLayout_t> describe(const Layout& layout) {
  cublasLtMatrixLayout_t made = nullptr;
  check_cublas(api().cublasLtMatrixLayoutCreate(&made, data_type(layout.dtype), layout.rows,
                                                layout.columns, layout.leading),
               "cublasLtMatrixLayoutCreate");
  Owned<cublasLtMatrixLayout_t> owned(made, api().cublasLtMatrixLayoutDestroy);
  if (layout.batch > 1) {
    set<std::int32_t>(made, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, layout.batch);
    set<std::int64_t>(made, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, layout.batch_stride);
  }
  return owned;
}

Owned<cublasLtMatmulDesc_t> describe(const Problem& problem) {
  cublasLtMatmulDesc_t made = nullptr;
  const cudaDataType_t scale_type = data_type(detail::compute_type(problem.a.dtype));
  check_cublas(api().cublasLtMatmulDescCreate(&made, problem.arithmetic, scale_type),
               "cublasLtMatmulDescCreate");
  Owned<cublasLtMatmulDesc_t> owned(made, api().cublasLtMatmulDescDestroy);
  set<std::int32_t>(made, CUBLASLT_MATMUL_DESC_TRANSA,
                    problem.a.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
  set<std::int32_t>(made, CUBLASLT_MATMUL_DESC_TRANSB,
                    problem.b.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
  set<std::uint32_t>(made, CUBLASLT_MATMUL_DESC_EPILOGUE, problem.epilogue);
  return owned;
}

Owned<cublasLtMatmulPreference_t> preferences_for(const Problem& problem) {
  cublasLtMatmulPreference_t made = nullptr;
  check_cublas(api().cublasLtMatmulPreferenceCreate(&made), "cublasLtMatmulPreferenceCreate");
  Owned<cublasLtMatmulPreference_t> owned(made, api().cublasLtMatmulPreferenceDestroy);
  set<std::uint64_t>(made, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace_bytes);
  // Otherwise a product that is split along its depth may add its parts in 16 bits.
  set<std::uint32_t>(made, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                     CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
  set<std::uint32_t>(made, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, problem.a.alignment);
  set<std::uint32_t>(made, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, problem.b.alignment);
  set<std::uint32_t>(made, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, problem.d.alignment);
  set<std::uint32_t>(made, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, problem.d.alignment);
  return owned;
}

class Plan {
 public:
  Plan(cublasLtHandle_t handle, const Problem& problem, const Matmul& kernel)
      : handle_(handle),
        operation_(describe(problem)),
        a_(describe(problem.a)),
        b_(describe(problem.b)),
        d_(describe(problem.d)) {
    point_at(kernel);  // the heuristic looks at the alignment of these pointers
    cublasLtMatmulHeuristicResult_t best{};
    int found = 0;
    const cublasStatus_t status = api().cublasLtMatmulAlgoGetHeuristic(
        handle_, operation_.get(), a_.get(), b_.get(), d_.get(), d_.get(),
        preferences_for(problem).get(), 1, &best, &found);
    if (status == CUBLAS_STATUS_NOT_SUPPORTED) return;
    check_cublas(status, "cublasLtMatmulAlgoGetHeuristic");
    if (found > 0 && best.state == CUBLAS_STATUS_SUCCESS) algorithm_ = best.algo;
  }

  bool run(const Matmul& kernel, void* workspace, cudaStream_t stream) {
    if (!algorithm_) return false;
    point_at(kernel);
    const auto multiply = [&]<class Scale>(Scale alpha) {
      const Scale beta = kernel.out.accumulate ? 1 : 0;
      void* out = address(kernel.out.array);
      return api().cublasLtMatmul(handle_, operation_.get(), &alpha, address(kernel.b), a_.get(),
                                  address(kernel.a), b_.get(), &beta, out, d_.get(), out, d_.get(),
                                  &*algorithm_, workspace, workspace_bytes, stream);
    };
    const cublasStatus_t status = kernel.a.dtype() == float64 ? multiply(1.0) : multiply(1.0F);
    // The heuristic sees neither beta nor the matrices, so its choice can still be refused.
    if (status == CUBLAS_STATUS_NOT_SUPPORTED) return false;
    check_cublas(status, "cublasLtMatmul");
    return true;
  }

 private:
  void point_at(const Matmul& kernel) {
    if (void* bias = bias_address(kernel))
      set<void*>(operation_.get(), CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
    if (void* auxiliary = address(kernel.pre_activation)) {
      set<void*>(operation_.get(), CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, auxiliary);
      set<std::int64_t>(operation_.get(), CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD,
                        kernel.pre_activation.size(-1));
    }
  }

  cublasLtHandle_t handle_;
  Owned<cublasLtMatmulDesc_t> operation_;
  Owned<cublasLtMatrixLayout_t> a_;
  Owned<cublasLtMatrixLayout_t> b_;
  Owned<cublasLtMatrixLayout_t> d_;
  std::optional<cublasLtMatmulAlgo_t> algorithm_;
};

class Cublas {
 public:
  explicit Cublas(Gpu& gpu) : gpu_(gpu) {
    check_cublas(api().cublasLtCreate(&handle_), "cublasLtCreate");
  }

  bool multiply(const Matmul& kernel) {
    const Problem problem(kernel);
    // Held until the call has queued all its kernels, which pass results through the workspace.
    const std::scoped_lock lock(mutex_);
    if (workspace_ == nullptr) workspace_ = gpu_.allocate(workspace_bytes);
    detail::check(workspace_ != nullptr,
                  "out of memory on {}: asked for {} bytes for cuBLASLt's workspace",
                  kernel.a.device(), workspace_bytes);
    Plan& plan = plans_.find(problem, [&] { return Plan(handle_, problem, kernel); });
    return plan.run(kernel, workspace_, gpu_.stream());
  }

 private:
  Gpu& gpu_;
  cublasLtHandle_t handle_ = nullptr;
  std::mutex mutex_;
  std::byte* workspace_ = nullptr;
  PlanCache<Problem, Plan> plans_{plans_kept};
};

}  // namespace

bool cublas_matmul(Gpu& gpu, const Matmul& kernel) {
  return state_of<Cublas>(gpu).multiply(kernel);
}

}  // namespace shardgrad::kernels::cuda
