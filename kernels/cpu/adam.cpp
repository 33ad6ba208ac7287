#include <array>

#include "shardgrad/kernels/adam_step.h"
#include "shardgrad/kernels/cpu/cpu.h"
#include "shardgrad/kernels/cpu/parallel.h"
#include "shardgrad/kernels/cpu/rows.h"
#include "shardgrad/kernels/cpu/simd.h"

namespace shardgrad::kernels::cpu {
namespace {

constexpr std::int64_t adam_block = 4096;

template <class T>
void update(const AdamSettings& settings, const Adam::Slot& slot, std::int64_t first,
            std::int64_t n) {
  std::array<T, adam_block> value_buffer;
  std::array<T, adam_block> grad_buffer;
  T* value = load(Strand(slot.value) + first, n, value_buffer.data());
  const T* grad = load(Strand(slot.grad) + first, n, grad_buffer.data());
  T* mean = slot.mean.data<T>() + first;
  T* square = slot.square.data<T>() + first;

  const std::int64_t skipped = slot.skipped.defined() ? *slot.skipped.data<std::int64_t>() : 0;
  const AdamStep<T> step = settings.at<T>(slot.step - skipped);
  simd_for<T>(n, [=](std::int64_t i) { step(value[i], grad[i], mean[i], square[i]); });
  store(value, n, Strand(slot.value) + first);
  if (slot.rounded.defined()) store(value, n, Strand(slot.rounded) + first);
}

}  // namespace

void run(const Adam& kernel) {
  if (kernel.skip.defined() && *kernel.skip.data<bool>()) {
    for (const Adam::Slot& slot : kernel.slots) ++*slot.skipped.data<std::int64_t>();
    return;
  }
  const AdamSettings settings(kernel);
  const auto length = [&](std::int64_t item) { return kernel.slots[item].value.numel(); };
  parallel_for_blocks(std::ssize(kernel.slots), adam_block, length,
                      [&](auto item, auto first, auto n, auto /*number*/) {
                        const Adam::Slot& slot = kernel.slots[item];
                        with_real(slot.mean.dtype(),
                                  [&]<class T>() { update<T>(settings, slot, first, n); });
                      });
}

}  // namespace shardgrad::kernels::cpu
