#include <cublasLt.h>

#include <array>
#include <cstdint>
#include <cstdlib>

#include "cuda_sim/tests/support.h"

namespace cuda_sim {
namespace {

using testing::FloatNear;
using testing::Pointwise;

/// A is 2 x 3 and B is 3 x 2, by columns, unless a test says otherwise.
class Matmul : public testing::Test {
 protected:
  Matmul() {
    cublasLtCreate(&handle);
    cublasLtMatmulDescCreate(&description, CUBLAS_COMPUTE_32F, CUDA_R_32F);
    cublasLtMatmulPreferenceCreate(&preference);
    cublasLtMatrixLayoutCreate(&a_layout, CUDA_R_32F, 2, 3, 2);
    cublasLtMatrixLayoutCreate(&b_layout, CUDA_R_32F, 3, 2, 3);
    cublasLtMatrixLayoutCreate(&d_layout, CUDA_R_32F, 2, 2, 2);
  }

  template <class T>
  void set(cublasLtMatmulDescAttributes_t attribute, T value) {
    EXPECT_EQ(cublasLtMatmulDescSetAttribute(description, attribute,
                                             static_cast<const void*>(&value), sizeof(T)),
              0);
  }
  template <class T>
  void set(cublasLtMatmulPreferenceAttributes_t attribute, T value) {
    EXPECT_EQ(cublasLtMatmulPreferenceSetAttribute(preference, attribute, &value, sizeof(T)), 0);
  }
  template <class T>
  void set(cublasLtMatrixLayout_t layout, cublasLtMatrixLayoutAttribute_t attribute, T value) {
    EXPECT_EQ(cublasLtMatrixLayoutSetAttribute(layout, attribute, &value, sizeof(T)), 0);
  }

  cublasStatus_t run(const void* left, const void* right, void* out, float beta = 0) {
    cublasLtMatmulHeuristicResult_t found = {};
    int count = 0;
    const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
        handle, description, a_layout, b_layout, d_layout, d_layout, preference, 1, &found, &count);
    if (count == 0) return status == CUBLAS_STATUS_SUCCESS ? CUBLAS_STATUS_NOT_SUPPORTED : status;
    const float alpha = 1;
    return cublasLtMatmul(handle, description, &alpha, left, a_layout, right, b_layout, &beta, out,
                          d_layout, out, d_layout, &found.algo, nullptr, 0, nullptr);
  }
  cublasStatus_t run() { return run(a.get(), b.get(), d.get()); }
  Floats result() {
    EXPECT_EQ(run(), CUBLAS_STATUS_SUCCESS);
    return d.read();
  }

  cublasLtHandle_t handle = nullptr;
  cublasLtMatmulDesc_t description = nullptr;
  cublasLtMatmulPreference_t preference = nullptr;
  cublasLtMatrixLayout_t a_layout = nullptr, b_layout = nullptr, d_layout = nullptr;
  Buffer<> a{Floats{1, 2, 3, 4, 5, 6}};
  Buffer<> b{Floats{1, 0, 1, 0, -1, 0}};
  Buffer<> d{4};
};

TEST_F(Matmul, AWrongLeadingDimensionShows) {
  EXPECT_THAT(result(), ElementsAre(6, 8, -3, -4));
  for (const std::int64_t too_small_or_large : {1, 3}) {
    set(a_layout, CUBLASLT_MATRIX_LAYOUT_LD, too_small_or_large);
    EXPECT_EQ(run(), CUBLAS_STATUS_INVALID_VALUE);
  }
}

TEST_F(Matmul, Transposes) {
  cublasLtMatrixLayoutCreate(&a_layout, CUDA_R_32F, 3, 2, 3);
  EXPECT_EQ(run(), CUBLAS_STATUS_INVALID_VALUE);
  set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
  EXPECT_THAT(result(), ElementsAre(4, 10, -2, -5));
}

TEST_F(Matmul, AccumulatesBatchesOfBfloat16InFloat) {
  constexpr int rows = 19;
  std::vector<__nv_bfloat16> values;
  Floats expected;
  for (int i = 0; i < 2 * rows; ++i) {
    values.emplace_back(i);
    expected.push_back(static_cast<float>(3 * i) + 0.125F);
  }
  const Buffer left(values);
  const Buffer right(std::vector{__nv_bfloat16(3)});
  const Buffer out(Floats(2 * rows, 0.125F));
  cublasLtMatrixLayoutCreate(&a_layout, CUDA_R_16BF, rows, 1, rows);
  cublasLtMatrixLayoutCreate(&b_layout, CUDA_R_16BF, 1, 1, 1);
  cublasLtMatrixLayoutCreate(&d_layout, CUDA_R_32F, rows, 1, rows);
  for (auto* layout : {a_layout, d_layout}) {
    set(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, 2);
    set(layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, std::int64_t{rows});
  }
  EXPECT_EQ(run(left.get(), right.get(), out.get(), 1), CUBLAS_STATUS_INVALID_VALUE);
  set(b_layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, 2);
  EXPECT_EQ(run(left.get(), right.get(), out.get(), 1), CUBLAS_STATUS_SUCCESS);
  EXPECT_EQ(out.read(), expected);
}

TEST_F(Matmul, Tf32DropsLowBits) {
  const Buffer left(Floats(6, 1.0001F));
  set(CUBLASLT_MATMUL_DESC_COMPUTE_TYPE, CUBLAS_COMPUTE_32F_FAST_TF32);
  EXPECT_EQ(run(left.get(), b.get(), d.get()), CUBLAS_STATUS_SUCCESS);
  EXPECT_THAT(d.read(), ElementsAre(2, 2, -1, -1));
}

TEST_F(Matmul, AddsBiasAndKeepsGelusInput) {
  const Buffer bias(Floats{-5, 3});
  const Buffer aux(10);
  set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias.get());
  set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_RELU_BIAS);
  EXPECT_THAT(result(), ElementsAre(1, 11, 0, 0));

  set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_GELU_AUX_BIAS);
  set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, aux.get());
  set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, std::int64_t{2});
  EXPECT_EQ(run(), CUBLAS_STATUS_INVALID_VALUE);
  set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, std::int64_t{8});
  EXPECT_THAT(result(), Pointwise(FloatNear(1e-5F), Floats{0.841192F, 11, 0, -0.158808F}));
  EXPECT_EQ(aux.read()[9], -1);

  set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_DGELU);
  EXPECT_THAT(result(), Pointwise(FloatNear(1e-4F), Floats{6.49778F, 8, 0, 0.33186F}));
}

TEST_F(Matmul, SumsBiasGradients) {
  const Buffer sums(2);
  set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, sums.get());
  set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BGRADA);
  result();
  EXPECT_THAT(sums.read(), ElementsAre(9, 12));

  set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BGRADB);
  EXPECT_EQ(run(), CUBLAS_STATUS_NOT_SUPPORTED);
  set(CUBLASLT_MATMUL_DESC_TRANSB, CUBLAS_OP_T);
  cublasLtMatrixLayoutCreate(&b_layout, CUDA_R_32F, 2, 3, 2);
  result();
  EXPECT_THAT(sums.read(), ElementsAre(1, 0));
}

TEST_F(Matmul, EpiloguesCanBeWithheld) {
  set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_RELU);
  setenv("CUDA_SIM_NO_EPILOGUES", "1", 1);
  EXPECT_EQ(run(), CUBLAS_STATUS_NOT_SUPPORTED);
  unsetenv("CUDA_SIM_NO_EPILOGUES");
  EXPECT_EQ(run(), CUBLAS_STATUS_SUCCESS);
}

TEST_F(Matmul, HoldsTheCallerToItsPreferences) {
  const Buffer flat(7);
  EXPECT_EQ(run(flat.get() + 1, b.get(), d.get()), CUBLAS_STATUS_NOT_SUPPORTED);
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, 4);
  EXPECT_EQ(run(flat.get() + 1, b.get(), d.get()), CUBLAS_STATUS_SUCCESS);
  ok(cudaDeviceSynchronize());
  set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, std::uint64_t{1024});
  EXPECT_EQ(run(), CUBLAS_STATUS_INVALID_VALUE);
}

TEST_F(Matmul, RefusesWrongSizesAndHostPointers) {
  const int ld = 2;
  EXPECT_EQ(cublasLtMatrixLayoutSetAttribute(a_layout, CUBLASLT_MATRIX_LAYOUT_LD, &ld, sizeof(ld)),
            CUBLAS_STATUS_INVALID_VALUE);
  const std::array<float, 6> on_host = {};
  EXPECT_EQ(run(on_host.data(), b.get(), d.get()), CUBLAS_STATUS_INVALID_VALUE);
}

}  // namespace
}  // namespace cuda_sim
