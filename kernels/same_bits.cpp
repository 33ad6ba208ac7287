#include "shardgrad/kernels/same_bits.h"

#include "shardgrad/core/cuda.h"
#include "shardgrad/kernels/cpu/pairs.h"
#include "shardgrad/kernels/threads.h"

namespace shardgrad::kernels {
namespace {

thread_local std::weak_ptr<const void> same_bits_request;

}  // namespace

std::shared_ptr<const void> ask_for_same_bits() {
  std::shared_ptr<const void> request = same_bits_request.lock();
  if (!request) same_bits_request = request = std::make_shared<bool>();
  return request;
}

bool same_bits_asked() { return !same_bits_request.expired(); }

std::string kind_of(Device device) {
  if (device.type == DeviceType::cuda) return shardgrad::cuda::get_device_name(device);
  return "cpu with " + cpu_capability() + (cpu::has_bf16_instructions() ? " and bf16" : "");
}

}  // namespace shardgrad::kernels
