#include "shardgrad/core/cuda/gpu.h"

#include <nvtx3/nvToolsExt.h>

#include <atomic>
#include <limits>
#include <memory>
#include <mutex>
#include <vector>

#include "shardgrad/core/cuda/driver_lock.h"
#include "shardgrad/core/cuda/properties.h"
#include "shardgrad/core/cuda/staging.h"

namespace shardgrad::detail {
namespace {

struct Census {
  int count = 0;  // stays unwritten when the call fails
  cudaError_t status = cudaGetDeviceCount(&count);
};

const Census& census() {
  static const Census taken;
  return taken;
}

void check_exists(Device device) {
  check(device.type == DeviceType::cuda, "expected a CUDA device, got {}", device);
  if (census().status != cudaSuccess) {
    fail("device {}: CUDA is not available on this machine: {}", device,
         cudaGetErrorString(census().status));
  }
  check(device.index >= 0 && device.index < census().count,
        "device {}: this machine has {} CUDA devices", device, census().count);
}

class Mark final : public GpuMark {
 public:
  explicit Mark(cudaStream_t stream) : event_(stream, cudaEventDefault) {}

  double seconds_since(const GpuMark& earlier) const override {
    const CudaEvent& other = static_cast<const Mark&>(earlier).event_;
    other.wait();
    event_.wait();
    return event_.milliseconds_since(other) / 1e3;
  }

  std::shared_ptr<void> open_range(const std::string& name) const override {
    return {nullptr,
            [range = nvtxRangeStartA(name.c_str())](void* /*nothing*/) { nvtxRangeEnd(range); }};
  }

 private:
  CudaEvent event_;
};

class Card final : public Gpu {
 public:
  explicit Card(int index) : index_(index), properties_(properties_of({DeviceType::cuda, index})) {
    const int capability = properties_.compute_capability;
    check(capability >= 75,
          "device cuda:{}: {} has compute capability {}.{}, but 7.5 is the least supported", index,
          properties_.name, capability / 10, capability % 10);
    make_current();
    check_cuda(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "cudaStreamCreate");

    // By default the pool would hand its memory back at every synchronisation.
    check_cuda(cudaDeviceGetDefaultMemPool(&pool_, index), "cudaDeviceGetDefaultMemPool");
    std::uint64_t keep_all = std::numeric_limits<std::uint64_t>::max();
    check_cuda(cudaMemPoolSetAttribute(pool_, cudaMemPoolAttrReleaseThreshold, &keep_all),
               "cudaMemPoolSetAttribute");

    // With unified addressing, mapped memory has the same address on the host and on the card.
    void* mapped = nullptr;
    check_cuda(
        cudaHostAlloc(&mapped, sizeof(IndexFault), cudaHostAllocMapped | cudaHostAllocPortable),
        "cudaHostAlloc");
    fault_ = new (mapped) IndexFault{};
  }

  void make_current() const { check_cuda(cudaSetDevice(index_), "cudaSetDevice"); }

  /// Lets `peer` access this card's memory pool, which CUDA's ordinary peer access does not cover.
  /// Otherwise copies between cards would go through the host, and NCCL could not write directly to
  /// a rank of the same process.
  void share_memory_with(const Card& peer) const {
    int possible = 0;
    check_cuda(cudaDeviceCanAccessPeer(&possible, peer.index_, index_), "cudaDeviceCanAccessPeer");
    if (possible == 0) return;
    const cudaMemAccessDesc access{{cudaMemLocationTypeDevice, peer.index_},
                                   cudaMemAccessFlagsProtReadWrite};
    check_cuda(cudaMemPoolSetAccess(pool_, &access, 1), "cudaMemPoolSetAccess");
  }

  const GpuProperties& properties() const override { return properties_; }
  cudaStream_t stream() const override { return stream_; }
  std::shared_ptr<const GpuMark> mark(cudaStream_t stream) override {
    return std::make_shared<Mark>(stream != nullptr ? stream : stream_);
  }
  IndexFault* index_fault() const override { return fault_; }

  std::byte* allocate(std::int64_t bytes) override {
    void* start = nullptr;
    const auto request = [&] {
      return cudaMallocAsync(&start, std::max<std::int64_t>(bytes, 1), stream_);
    };
    cudaError_t status = request();
    if (status == cudaErrorMemoryAllocation) {
      cudaGetLastError();
      empty_cache();
      status = request();
    }
    if (status != cudaErrorMemoryAllocation) check_cuda(status, "cudaMallocAsync");
    if (status != cudaSuccess) cudaGetLastError();
    return status == cudaSuccess ? static_cast<std::byte*>(start) : nullptr;
  }

  void deallocate(std::byte* start) noexcept override {
    // It fails only when CUDA is broken, which the next call reports, or has shut down.
    if (cudaSetDevice(index_) == cudaSuccess) cudaFreeAsync(start, stream_);
  }

  std::int64_t reserved_bytes() const override {
    std::uint64_t bytes = 0;
    check_cuda(cudaMemPoolGetAttribute(pool_, cudaMemPoolAttrReservedMemCurrent, &bytes),
               "cudaMemPoolGetAttribute");
    return static_cast<std::int64_t>(bytes);
  }

  void empty_cache() override {
    check_cuda(cudaStreamSynchronize(stream_),
               "cudaStreamSynchronize");  // frees must have happened
    check_cuda(cudaMemPoolTrimTo(pool_, 0), "cudaMemPoolTrimTo");
  }

  void upload(std::span<const std::byte> host, std::byte* device) override {
    uploads_.upload(host, device, stream_);
  }

  void download(const std::byte* device, std::span<std::byte> host) override {
    // A copy to pageable memory would wait inside the driver, where it can hold up other threads.
    check_cuda(cudaStreamSynchronize(stream_), "cudaStreamSynchronize");
    check_cuda(cudaMemcpyAsync(host.data(), device, host.size(), cudaMemcpyDeviceToHost, stream_),
               "cudaMemcpyAsync");
    synchronize();
  }

  void copy_to(Gpu& other, std::span<const std::byte> source, std::byte* target) override {
    const auto& peer = static_cast<const Card&>(other);
    // The target was allocated in the peer's stream, so the copy must wait until that stream has
    // reached the allocation.
    peer.make_current();
    const CudaEvent target_ready(peer.stream_);
    make_current();
    target_ready.hold_back(stream_);
    check_cuda(
        cudaMemcpyPeerAsync(target, peer.index_, source.data(), index_, source.size(), stream_),
        "cudaMemcpyPeerAsync");
    CudaEvent(stream_).hold_back(peer.stream_);
  }

  void synchronize() override {
    check_cuda(cudaStreamSynchronize(stream_), "cudaStreamSynchronize");
    const std::scoped_lock lock(mutex_);
    if (!failure_.empty()) throw Error(std::exchange(failure_, {}));
    if (fault_->raised == 0) return;
    // A kernel that another thread queued may still be filling in the fault.
    check_cuda(cudaStreamSynchronize(stream_), "cudaStreamSynchronize");
    const IndexFault fault = std::exchange(*fault_, {});
    check(!fault.is_class, "{}: target {} is out of range for {} classes", fault.op, fault.value,
          fault.limit);
    fail("{}: index {} is out of range for size {}", fault.op, fault.value, fault.limit);
  }

  void report_failure(const std::string& message) override {
    const std::scoped_lock lock(mutex_);
    failure_ = message;
  }

 private:
  int index_;
  GpuProperties properties_;
  cudaStream_t stream_ = nullptr;
  cudaMemPool_t pool_ = nullptr;
  IndexFault* fault_ = nullptr;
  UploadRing uploads_;
  std::mutex mutex_;
  std::string failure_;
};

}  // namespace

int Gpu::count() { return census().status == cudaSuccess ? census().count : 0; }

GpuProperties properties_of(Device device) {
  check_exists(device);
  cudaDeviceProp properties{};
  check_cuda(cudaGetDeviceProperties(&properties, device.index), "cudaGetDeviceProperties");
  return {properties.name, properties.multiProcessorCount, 10 * properties.major + properties.minor,
          static_cast<std::int64_t>(properties.totalGlobalMem)};
}

Gpu& Gpu::of(Device device) {
  check_exists(device);
  // Cards are never destroyed: tensors may outlive any static object, and CUDA shuts down first.
  static auto& cards = *new std::vector<std::atomic<Card*>>(count());
  const auto current = [&]() -> Card* {
    Card* card = cards[device.index];
    if (card != nullptr) card->make_current();
    return card;
  };
  if (Card* card = current()) return *card;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  if (Card* card = current()) return *card;
  const DriverLock opening;
  auto card = std::make_unique<Card>(device.index);
  for (const Card* other : cards) {
    if (other == nullptr) continue;
    card->share_memory_with(*other);
    other->share_memory_with(*card);
  }
  return *(cards[device.index] = card.release());
}

}  // namespace shardgrad::detail
