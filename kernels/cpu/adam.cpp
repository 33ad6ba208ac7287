#include <array>
#include <cmath>
#include <vector>

#include "shardgrad/kernels/cpu/cpu.h"
#include "shardgrad/kernels/cpu/parallel.h"
#include "shardgrad/kernels/cpu/rows.h"
#include "shardgrad/kernels/cpu/simd.h"

namespace shardgrad::kernels::cpu {
namespace {

constexpr std::int64_t block = 4096;

struct BiasCorrection {
  double step_size;
  double square_scale;
};

template <class T>
void update(const Adam& kernel, const Adam::Slot& slot, BiasCorrection correction,
            std::int64_t first, std::int64_t n) {
  std::array<T, block> value_buffer;
  std::array<T, block> grad_buffer;
  T* value = load(Strand(slot.value) + first, n, value_buffer.data());
  const T* grad = load(Strand(slot.grad) + first, n, grad_buffer.data());
  T* mean = slot.mean.data<T>() + first;
  T* square = slot.square.data<T>() + first;

  const auto penalty = static_cast<T>(kernel.decoupled ? 0 : kernel.weight_decay);
  const auto shrink = static_cast<T>(kernel.decoupled ? 1 - kernel.lr * kernel.weight_decay : 1);
  const auto mean_rate = static_cast<T>(1 - kernel.beta1);
  const auto beta2 = static_cast<T>(kernel.beta2);
  const auto square_rate = static_cast<T>(1 - kernel.beta2);
  const auto eps = static_cast<T>(kernel.eps);
  const auto step_size = static_cast<T>(correction.step_size);
  const auto square_scale = static_cast<T>(correction.square_scale);
  simd_for<T>(n, [=](std::int64_t i) {
    const T old = value[i];
    const T g = grad[i] + penalty * old;
    const T m = mean[i] + mean_rate * (g - mean[i]);
    const T v = beta2 * square[i] + square_rate * g * g;
    mean[i] = m;
    square[i] = v;
    value[i] = shrink * old - step_size * m / (std::sqrt(v) * square_scale + eps);
  });
  store(value, n, Strand(slot.value) + first);
}

}  // namespace

void run(const Adam& kernel) {
  if (kernel.skip.defined() && *kernel.skip.data<bool>()) {
    for (const Adam::Slot& slot : kernel.slots) ++*slot.skipped.data<std::int64_t>();
    return;
  }
  std::vector<BiasCorrection> corrections;
  corrections.reserve(kernel.slots.size());
  for (const Adam::Slot& slot : kernel.slots) {
    const std::int64_t step =
        slot.step - (slot.skipped.defined() ? *slot.skipped.data<std::int64_t>() : 0);
    corrections.push_back({kernel.lr / (1 - std::pow(kernel.beta1, step)),
                           1 / std::sqrt(1 - std::pow(kernel.beta2, step))});
  }
  const auto length = [&](std::int64_t item) { return kernel.slots[item].value.numel(); };
  parallel_for_blocks(
      std::ssize(kernel.slots), block, length, [&](auto item, auto first, auto n, auto /*number*/) {
        const Adam::Slot& slot = kernel.slots[item];
        with_real(slot.mean.dtype(),
                  [&]<class T>() { update<T>(kernel, slot, corrections[item], first, n); });
      });
}

}  // namespace shardgrad::kernels::cpu
