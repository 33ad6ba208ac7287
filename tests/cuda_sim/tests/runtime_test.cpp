#include <dlfcn.h>

#include <cstdint>
#include <thread>

#include "cuda_sim/tests/support.h"

namespace cuda_sim {
namespace {

void copy(float* to, const float* from, cudaStream_t stream) {
  cudaMemcpyAsync(to, from, sizeof(float), cudaMemcpyDefault, stream);
}

bool consumes(bool waits) {
  const Buffer source(Floats{1});
  const Buffer middle(1);
  const Buffer result(1);
  const TestStream producer;
  const TestStream consumer;
  copy(middle.get(), source.get(), producer);
  if (waits) consumer.wait_for(producer);
  copy(result.get(), middle.get(), consumer);
  ok(cudaStreamSynchronize(consumer));
  return result.read() == Floats{1};
}

TEST(Streams, AMissingEventWaitShows) {
  EXPECT_EQ(failing_schedules([] { return consumes(true); }), 0);
  EXPECT_GE(failing_schedules([] { return consumes(false); }), 2);
}

// The reader is waited for first, so only a writer that runs early can spoil its input.
bool overwrites_after_reading(bool waits) {
  const Buffer buffer(Floats{1});
  const Buffer result(1);
  const TestStream reader;
  const TestStream writer;
  copy(result.get(), buffer.get(), reader);
  if (waits) writer.wait_for(reader);
  ok(cudaMemsetAsync(buffer.get(), 0, sizeof(float), writer));
  ok(cudaStreamSynchronize(reader));
  return result.read() == Floats{1};
}

TEST(Streams, ABufferReusedTooEarlyShows) {
  EXPECT_EQ(failing_schedules([] { return overwrites_after_reading(true); }), 0);
  EXPECT_GE(failing_schedules([] { return overwrites_after_reading(false); }), 1);
}

bool frees_after_reading(bool waits) {
  const Buffer result(1);
  const TestStream owner;
  const TestStream reader;
  float* buffer = nullptr;
  ok(cudaMallocAsync(&buffer, sizeof(float), owner));
  reader.wait_for(owner);
  copy(result.get(), buffer, reader);
  if (waits) owner.wait_for(reader);
  cudaFreeAsync(buffer, owner);
  cudaStreamSynchronize(owner);
  return fault_after_running().empty();
}

TEST(Streams, ABufferFreedTooEarlyIsAFault) {
  EXPECT_EQ(failing_schedules([] { return frees_after_reading(true); }), 0);
  EXPECT_GE(failing_schedules([] { return frees_after_reading(false); }), 2);
}

TEST(Streams, OnlyBlockingStreamsFollowTheDefaultStream) {
  set_seed(0);
  const Buffer buffer(Floats{1, 1});
  const TestStream independent;
  cudaStream_t blocking = nullptr;
  ok(cudaStreamCreateWithFlags(&blocking, cudaStreamDefault));
  ok(cudaMemsetAsync(buffer.get(), 0, sizeof(float), blocking));
  ok(cudaMemsetAsync(buffer.get() + 1, 0, sizeof(float), independent));
  ok(cudaStreamDestroy(blocking));
  EXPECT_THAT(buffer.read(), ElementsAre(0, 1));
}

TEST(Streams, PollingMakesProgressButNotAtOnce) {
  set_seed(0);
  const Buffer buffer(1);
  const TestStream stream;
  ok(cudaMemsetAsync(buffer.get(), 0, sizeof(float), stream));
  EXPECT_EQ(cudaStreamQuery(stream), cudaErrorNotReady);
  EXPECT_THAT(buffer.read(), Each(IsNan()));
  while (cudaStreamQuery(stream) == cudaErrorNotReady) {
  }
  EXPECT_THAT(buffer.read(), Each(0));
}

TEST(Copies, PinnedMemoryIsReadLateAndPageableMemoryAtOnce) {
  set_seed(0);
  const Buffer buffer(2);
  float* pinned = nullptr;
  ok(cudaHostAlloc(&pinned, sizeof(float), cudaHostAllocPortable));
  float pageable = *pinned = 1;
  reset_counters();
  copy(buffer.get(), pinned, nullptr);
  copy(buffer.get() + 1, &pageable, nullptr);
  pageable = *pinned = 2;
  EXPECT_EQ(counters().host_synchronizations, 0);
  EXPECT_THAT(buffer.read(), ElementsAre(2, 1));
  EXPECT_EQ(counters().host_synchronizations, 1);
  EXPECT_EQ(counters().bytes_to_device, 8);
  ok(cudaFreeHost(pinned));
}

TEST(Copies, BoundsAndKindsAreChecked) {
  const Buffer buffer(2);
  Floats host(3);
  EXPECT_EQ(cudaMemcpy(host.data(), buffer.get(), 12, cudaMemcpyDefault), cudaErrorInvalidValue);
  EXPECT_EQ(cudaMemcpy(host.data(), buffer.get(), 8, cudaMemcpyHostToDevice),
            cudaErrorInvalidValue);
  EXPECT_EQ(cudaGetLastError(), cudaErrorInvalidValue);
  EXPECT_EQ(cudaGetLastError(), cudaSuccess);
}

TEST(Copies, CrossDevices) {
  const Buffer source(Floats{3});
  ok(cudaSetDevice(1));
  const Buffer target(1);
  ok(cudaMemcpyPeerAsync(target.get(), 1, source.get(), 0, sizeof(float)));
  EXPECT_THAT(target.read(), Each(3));
  ok(cudaSetDevice(0));
}

TEST(Memory, TheHostCannotReadIt) {
  const Buffer buffer(Floats{1});
  const auto peek = [&] { return float{*static_cast<volatile float*>(buffer.get())}; };
  EXPECT_THAT(buffer.read(), Each(1));
  EXPECT_DEATH(peek(), "accessed by host code");
  EXPECT_DEATH(std::thread(peek).join(), "accessed by host code");
}

TEST(Memory, StartsAsNanAndBarelyAlignedEvenWhenReused) {
  for (int round = 0; round < 40; ++round) {
    const std::size_t count = 100000 + round * 1001;
    const Buffer buffer(count);
    float last = 0;
    ok(cudaMemcpy(&last, buffer.get() + count - 1, sizeof(last), cudaMemcpyDefault));
    EXPECT_THAT(last, IsNan());
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(buffer.get()) % 512, 256);
    ok(cudaMemsetAsync(buffer.get(), 0, count * sizeof(float)));
  }
}

TEST(Memory, RunsOutAndRecovers) {
  std::size_t available = 0;
  std::size_t total = 0;
  ok(cudaMemGetInfo(&available, &total));
  void* pointer = nullptr;
  EXPECT_EQ(cudaMallocAsync(&pointer, available + 1, nullptr), cudaErrorMemoryAllocation);
  ok(cudaMallocAsync(&pointer, 1, nullptr));
  ok(cudaFreeAsync(pointer, nullptr));
  EXPECT_EQ(cudaFreeAsync(pointer, nullptr), cudaErrorInvalidValue);
}

TEST(Libraries, AreFoundByName) {
  EXPECT_NE(dlsym(RTLD_DEFAULT, "cublasLtMatmul"), nullptr);
  EXPECT_NE(dlsym(RTLD_DEFAULT, "ncclAllReduce"), nullptr);
}

}  // namespace
}  // namespace cuda_sim
