#include <cstring>
#include <span>

#include "cuda_sim/cublas/problem.h"

using namespace cuda_sim;
using namespace cuda_sim::cublas;

namespace {

using Field = std::span<std::byte>;

template <class T>
Field bytes_of(T& value) {
  return std::as_writable_bytes(std::span(&value, 1));
}

[[noreturn]] void refuse(int attribute) {
  throw Violation(CUBLAS_STATUS_NOT_SUPPORTED,
                  fmt::format("attribute {} is unknown or not simulated", attribute));
}

Field field(cublasLtMatrixLayout_t handle, cublasLtMatrixLayoutAttribute_t attribute) {
  Layout& layout = Handles<Layout>::find(handle);
  switch (attribute) {
    case CUBLASLT_MATRIX_LAYOUT_TYPE:
      return bytes_of(layout.type);
    case CUBLASLT_MATRIX_LAYOUT_ORDER:
      return bytes_of(layout.order);
    case CUBLASLT_MATRIX_LAYOUT_ROWS:
      return bytes_of(layout.rows);
    case CUBLASLT_MATRIX_LAYOUT_COLS:
      return bytes_of(layout.cols);
    case CUBLASLT_MATRIX_LAYOUT_LD:
      return bytes_of(layout.ld);
    case CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT:
      return bytes_of(layout.batch_count);
    case CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET:
      return bytes_of(layout.batch_stride);
    default:
      refuse(attribute);
  }
}

Field field(cublasLtMatmulDesc_t handle, cublasLtMatmulDescAttributes_t attribute) {
  Description& description = Handles<Description>::find(handle);
  switch (attribute) {
    case CUBLASLT_MATMUL_DESC_COMPUTE_TYPE:
      return bytes_of(description.compute_type);
    case CUBLASLT_MATMUL_DESC_SCALE_TYPE:
      return bytes_of(description.scale_type);
    case CUBLASLT_MATMUL_DESC_POINTER_MODE:
      return bytes_of(description.pointer_mode);
    case CUBLASLT_MATMUL_DESC_TRANSA:
      return bytes_of(description.transpose_a);
    case CUBLASLT_MATMUL_DESC_TRANSB:
      return bytes_of(description.transpose_b);
    case CUBLASLT_MATMUL_DESC_EPILOGUE:
      return bytes_of(description.epilogue);
    case CUBLASLT_MATMUL_DESC_BIAS_POINTER:
      return bytes_of(description.bias);
    case CUBLASLT_MATMUL_DESC_BIAS_BATCH_STRIDE:
      return bytes_of(description.bias_batch_stride);
    case CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE:
      return bytes_of(description.bias_type);
    case CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER:
      return bytes_of(description.aux);
    case CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD:
      return bytes_of(description.aux_ld);
    case CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_BATCH_STRIDE:
      return bytes_of(description.aux_batch_stride);
    case CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_DATA_TYPE:
      return bytes_of(description.aux_type);
    case CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET:
      return bytes_of(description.sm_count_target);
    default:
      refuse(attribute);
  }
}

Field field(cublasLtMatmulPreference_t handle, cublasLtMatmulPreferenceAttributes_t attribute) {
  Preference& preference = Handles<Preference>::find(handle);
  switch (attribute) {
    case CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES:
      return bytes_of(preference.workspace_bytes);
    case CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK:
      return bytes_of(preference.reduction_schemes);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES:
      return bytes_of(preference.alignment_a);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES:
      return bytes_of(preference.alignment_b);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES:
      return bytes_of(preference.alignment_c);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES:
      return bytes_of(preference.alignment_d);
    default:
      refuse(attribute);
  }
}

void assign(Field target, const void* value, std::size_t size) {
  require(value != nullptr, "the value is null");
  require(size == target.size(), "the attribute takes {} bytes, not {}", target.size(), size);
  std::memcpy(target.data(), value, size);
}

std::pair<const char*, const char*> status_text(cublasStatus_t status) {
  switch (status) {
    case CUBLAS_STATUS_SUCCESS:
      return {"CUBLAS_STATUS_SUCCESS", "success"};
    case CUBLAS_STATUS_NOT_INITIALIZED:
      return {"CUBLAS_STATUS_NOT_INITIALIZED", "the library was not initialized"};
    case CUBLAS_STATUS_INVALID_VALUE:
      return {"CUBLAS_STATUS_INVALID_VALUE", "an unsupported value or parameter was passed"};
    case CUBLAS_STATUS_EXECUTION_FAILED:
      return {"CUBLAS_STATUS_EXECUTION_FAILED", "the function failed to launch on the GPU"};
    case CUBLAS_STATUS_NOT_SUPPORTED:
      return {"CUBLAS_STATUS_NOT_SUPPORTED", "the requested functionality is not supported"};
    default:
      return {"<unknown>", "<unknown>"};
  }
}

}  // namespace

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type,
                                          std::uint64_t rows, std::uint64_t cols, std::int64_t ld) {
  return library_call(__func__, [&] { Handles<Layout>::create(layout, {type, rows, cols, ld}); });
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t layout,
                                                cublasLtMatrixLayoutAttribute_t attribute,
                                                const void* value, std::size_t size) {
  return library_call(__func__, [&] { assign(field(layout, attribute), value, size); });
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
  return library_call(__func__, [&] { Handles<Layout>::destroy(layout); });
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* description,
                                        cublasComputeType_t compute_type,
                                        cudaDataType_t scale_type) {
  return library_call(__func__, [&] {
    Handles<Description>::create(description, {compute_type, static_cast<int>(scale_type)});
  });
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t description,
                                              cublasLtMatmulDescAttributes_t attribute,
                                              const void* value, std::size_t size) {
  return library_call(__func__, [&] { assign(field(description, attribute), value, size); });
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t description) {
  return library_call(__func__, [&] { Handles<Description>::destroy(description); });
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) {
  return library_call(__func__, [&] { Handles<Preference>::create(preference); });
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t attribute,
                                                    const void* value, std::size_t size) {
  return library_call(__func__, [&] { assign(field(preference, attribute), value, size); });
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) {
  return library_call(__func__, [&] { Handles<Preference>::destroy(preference); });
}

const char* cublasLtGetStatusName(cublasStatus_t status) { return status_text(status).first; }
const char* cublasLtGetStatusString(cublasStatus_t status) { return status_text(status).second; }

std::size_t cublasLtGetVersion() { return CUBLAS_VERSION; }
