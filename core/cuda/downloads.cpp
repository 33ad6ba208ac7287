#include "shardgrad/core/cuda/downloads.h"

#include "shardgrad/core/cuda/driver_lock.h"
#include "shardgrad/core/cuda/runtime.h"

namespace shardgrad::detail {
namespace {

class SideStream final : public Downloads {
 public:
  SideStream(Device device, std::int64_t bytes) : device_(device) {
    Gpu::of(device_);
    const DriverLock pinning;
    check_cuda(cudaHostAlloc(&pinned_, bytes, cudaHostAllocPortable), "cudaHostAlloc");
    check_cuda(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "cudaStreamCreate");
  }
  SideStream(const SideStream&) = delete;
  SideStream& operator=(const SideStream&) = delete;
  ~SideStream() override {
    cudaStreamSynchronize(stream_);
    cudaStreamDestroy(stream_);
    const DriverLock unpinning;
    cudaFreeHost(pinned_);
  }

  std::byte* buffer() const override { return static_cast<std::byte*>(pinned_); }

  std::function<void()> start(std::span<const std::byte> source, std::byte* target) override {
    CudaEvent(Gpu::of(device_).stream()).hold_back(stream_);
    check_cuda(
        cudaMemcpyAsync(target, source.data(), source.size(), cudaMemcpyDeviceToHost, stream_),
        "cudaMemcpyAsync");
    latest_ = std::make_shared<CudaEvent>(stream_);
    return [done = latest_] { done->wait(); };
  }

  void hold_back_card() noexcept override {
    try {
      if (latest_) std::exchange(latest_, nullptr)->hold_back(Gpu::of(device_).stream());
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): CUDA is broken, and will say so again
    }
  }

 private:
  Device device_;
  void* pinned_ = nullptr;
  cudaStream_t stream_ = nullptr;
  std::shared_ptr<CudaEvent> latest_;
};

}  // namespace

std::shared_ptr<Downloads> Downloads::open(Device device, std::int64_t bytes) {
  return std::make_shared<SideStream>(device, bytes);
}

}  // namespace shardgrad::detail
