#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <array>
#include <numeric>

#include "cuda_sim/machine/asan.h"
#include "cuda_sim/tests/support.h"

namespace cuda_sim {
namespace {

constexpr unsigned whole_warp = ~0U;

template <class... Parameters, class... Arguments>
cudaError_t run(cudaLaunchConfig_t config, void (*kernel)(Parameters...), Arguments... arguments) {
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

float* shared_floats() {
  return reinterpret_cast<float*>(shardgrad::cuda::dynamic_shared_memory());
}

__global__ void nothing() {}

__global__ void count_visits(int* visits) {
  const unsigned block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  const unsigned thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  atomicAdd(&visits[block * blockDim.x * blockDim.y * blockDim.z + thread], 1);
}

TEST(Kernels, EveryThreadRunsOnce) {
  const auto works = [] {
    const Buffer<int> visits(std::vector(24 * 45, 0));
    ok(run({{4, 3, 2}, {5, 3, 3}}, count_visits, visits.get()));
    return visits.read() == std::vector(24 * 45, 1);
  };
  EXPECT_EQ(failing_schedules(works), 0);
}

__global__ void __launch_bounds__(1024)
    block_sum(float* __restrict__ sums, const __grid_constant__ bool barrier) {
  __shared__ float partial[32];
  auto sum = static_cast<float>(threadIdx.x + blockIdx.x);
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) {
    sum += __shfl_xor_sync(whole_warp, sum, distance);
  }
  if (threadIdx.x % warpSize == 0) partial[threadIdx.x / warpSize] = sum;
  if (barrier) __syncthreads();
  if (threadIdx.x == 0) sums[blockIdx.x] = std::accumulate(partial, partial + 32, 0.0F);
}

bool sums_blocks(bool barrier) {
  const Buffer sums(3);
  ok(run({3, 1024}, block_sum, sums.get(), barrier));
  return sums.read() == Floats{523776, 524800, 525824};
}

TEST(Kernels, AMissingBarrierShows) {
  EXPECT_EQ(failing_schedules([] { return sums_blocks(true); }), 0);
  EXPECT_EQ(failing_schedules([] { return sums_blocks(false); }), schedule_count);
}

__global__ void swap_neighbours(float* out, bool barrier) {
  shared_floats()[threadIdx.x] = 1;
  if (barrier) __syncwarp();
  out[threadIdx.x] = shared_floats()[threadIdx.x ^ 1U];
}

TEST(Kernels, AMissingWarpBarrierReadsNan) {
  const Buffer out(32);
  ok(run({1, 32, 128}, swap_neighbours, out.get(), true));
  EXPECT_THAT(out.read(), Each(1));
  ok(run({1, 32, 128}, swap_neighbours, out.get(), false));
  EXPECT_THAT(out.read(), testing::Contains(IsNan()));
}

__global__ void warp_operations(double* out) {
  const unsigned lane = threadIdx.x;
  const unsigned half = lane < 16 ? 0xFFFFU : 0xFFFF0000U;
  const double results[] = {__shfl_sync(whole_warp, 0.5 + lane, 3, 8),
                            __shfl_up_sync(whole_warp, 0.5F + lane, 2),
                            __shfl_down_sync(whole_warp, 0.5 + lane, 7, 8),
                            __shfl_xor_sync(half, 0.5 + lane, 2),
                            1.0 * __ballot_sync(whole_warp, lane == 1 || lane == 4),
                            1.0 * __any_sync(half, lane == 0),
                            1.0 * __all_sync(half, lane > 0),
                            1.0 * __syncthreads_count(lane < 5)};
  if (lane == 17) std::copy_n(results, 8, out);
}

TEST(Kernels, ShufflesAndVotes) {
  const Buffer<double> out(8);
  ok(run({1, 32}, warp_operations, out.get()));
  EXPECT_THAT(out.read(), ElementsAre(19.5, 15.5, 17.5, 19.5, 18, 0, 1, 5));
}

__global__ void exit_before_barrier() {
  if (threadIdx.x < 40) __syncthreads();
}

__global__ void two_barriers() {
  if (threadIdx.x < 32) {  // NOLINT(bugprone-branch-clone): that is the fault
    __syncthreads();
  } else {
    __syncthreads();
  }
}

__global__ void exit_before_shuffle() {
  if (threadIdx.x < 20) __shfl_down_sync(whole_warp, 1, 1);
}

__global__ void barrier_beside_shuffle() {
  if (threadIdx.x < 20) __shfl_down_sync(whole_warp, 1, 1);
  __syncthreads();
}

TEST(Kernels, DivergenceIsAFault) {
  const auto fault_of = [](void (*kernel)()) {
    run({2, 64}, kernel);
    return fault_after_running();
  };
  EXPECT_THAT(fault_of(exit_before_barrier), HasSubstr("24 of 64 threads exited"));
  EXPECT_THAT(fault_of(two_barriers), HasSubstr("divergent barrier"));
  EXPECT_THAT(fault_of(exit_before_shuffle), HasSubstr("exited lanes 0xfff00000"));
  EXPECT_THAT(fault_of(barrier_beside_shuffle), HasSubstr("divergent warp"));
  EXPECT_TRUE(sums_blocks(true));
}

TEST(Kernels, AFaultIsSticky) {
  run({1, 64}, exit_before_barrier);
  EXPECT_EQ(cudaDeviceSynchronize(), cudaErrorLaunchFailure);
  EXPECT_EQ(cudaGetLastError(), cudaErrorLaunchFailure);
  EXPECT_EQ(run({1, 1}, nothing), cudaErrorLaunchFailure);
  take_fault();
}

struct Span {
  __nv_bfloat16* data;
  int size;
};

__global__ void fill(Span span) {
  if (static_cast<int>(threadIdx.x) < span.size) span.data[threadIdx.x] = __float2bfloat16(1);
}

void expect_out_of_bounds(const std::function<void()>& launch) {
#ifdef CUDA_SIM_ASAN
  EXPECT_DEATH((launch(), cudaDeviceSynchronize()), "use-after-poison");
#else
  launch();
  EXPECT_THAT(fault_after_running(), HasSubstr("out-of-bounds write"));
#endif
}

TEST(Kernels, AnOutOfBoundsWriteShows) {
  const Buffer<__nv_bfloat16> buffer(7);
  ok(run({1, 32}, fill, Span{buffer.get(), 7}));
  EXPECT_EQ(fault_after_running(), "");
  expect_out_of_bounds([&] { run({1, 32}, fill, Span{buffer.get(), 8}); });

  const Buffer out(32);
  expect_out_of_bounds([&] { run({1, 32, 124}, swap_neighbours, out.get(), true); });
}

__global__ void copy_vector(const float* from, float* to) {
  *reinterpret_cast<float4*>(to) = *reinterpret_cast<const float4*>(from);
}

TEST(Kernels, AMisalignedAccessIsFatal) {
  const Buffer buffer(12);
  const auto copy_to = [&](int offset) {
    run({1, 1}, copy_vector, buffer.get(), buffer.get() + offset);
    return cudaDeviceSynchronize();
  };
  ok(copy_to(4));
  EXPECT_DEATH(copy_to(5), "misaligned");
}

TEST(Kernels, AnotherDevicesMemoryIsOutOfReach) {
  const Buffer<__nv_bfloat16> buffer(8);
  ok(cudaSetDevice(1));
  EXPECT_EQ(run({1, 1}, count_visits, reinterpret_cast<int*>(buffer.get())), cudaErrorInvalidValue);
  EXPECT_DEATH((run({1, 1}, fill, Span{buffer.get(), 1}), cudaDeviceSynchronize()),
               "another device");
  ok(cudaSetDevice(0));
}

template <std::size_t Bytes>
__global__ void take(std::array<char, Bytes> /*bytes*/) {}

TEST(Kernels, LaunchLimits) {
  EXPECT_EQ(run({0, 1}, nothing), cudaErrorInvalidConfiguration);
  EXPECT_EQ(run({{1, 65536}, 1}, nothing), cudaErrorInvalidConfiguration);
  EXPECT_EQ(run({1, {33, 32}}, nothing), cudaErrorInvalidConfiguration);
  ok(run({1, 1}, take<32764>, std::array<char, 32764>{}));
  EXPECT_EQ(run({1, 1}, take<32765>, std::array<char, 32765>{}), cudaErrorInvalidValue);
  int on_host = 0;
  EXPECT_EQ(run({1, 1}, count_visits, &on_host), cudaErrorInvalidValue);

  EXPECT_EQ(run({1, 1, 50000}, nothing), cudaErrorInvalidValue);
  ok(cudaFuncSetAttribute(nothing, cudaFuncAttributeMaxDynamicSharedMemorySize, 50000));
  ok(run({1, 1, 50000}, nothing));

  const TestStream on_first_device;
  ok(cudaSetDevice(1));
  EXPECT_EQ(run({1, 1, 50000}, nothing), cudaErrorInvalidValue);
  EXPECT_EQ(run({1, 1, 0, on_first_device}, nothing), cudaErrorInvalidResourceHandle);
  ok(cudaSetDevice(0));
  ok(cudaFuncSetAttribute(nothing, cudaFuncAttributeMaxDynamicSharedMemorySize, 0));
}

}  // namespace
}  // namespace cuda_sim
