// Times each fused kernel against its floor: the time of its arithmetic at this CPU's peak rate, or
// of moving its bytes at the speed of a plain pass over memory, whichever is longer. `of_floor` is
// the floor divided by the measured time, so 1 is perfect.

#include <benchmark/benchmark.h>
#include <shardgrad/shardgrad.h>

#include <chrono>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace {

namespace sg = shardgrad;
using sg::Tensor;

double shortest_seconds(const std::function<void()>& action) {
  double shortest = 1e9;
  for (int trial = 0; trial < 7; ++trial) {
    const auto started = std::chrono::steady_clock::now();
    action();
    shortest =
        std::min(shortest,
                 std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count());
  }
  return shortest;
}

constexpr std::int64_t rounds = 5'000'000;

// Loops that run at the CPU's peak: twelve independent sums hide the instruction's latency. Each
// loop returns the number of floating-point operations that it did.
#ifdef __x86_64__
#define PEAK_LOOP(name, isa, Vector, instruction, operations)              \
  [[gnu::target(isa)]] double name() {                                     \
    const Vector factor{};                                                 \
    Vector sums[12]{}; /* NOLINT(*-avoid-c-arrays) */                      \
    for (std::int64_t round = 0; round < rounds; ++round) {                \
      _Pragma("GCC unroll 12") for (auto& sum : sums) {                    \
        asm volatile(instruction " %1, %1, %0" : "+v"(sum) : "v"(factor)); \
      }                                                                    \
    }                                                                      \
    return 12.0 * rounds * (operations);                                   \
  }
PEAK_LOOP(avx2_loop, "avx2,fma", __m256, "vfmadd231ps", 16)
PEAK_LOOP(avx512_loop, "avx512f", __m512, "vfmadd231ps", 32)
PEAK_LOOP(bf16_loop, "avx512f", __m512, "vdpbf16ps", 64)
#endif

/// FLOP/s on all threads; 0 where it cannot be measured.
double measure_peak([[maybe_unused]] bool bf16) {
  double (*loop)() = nullptr;
#ifdef __x86_64__
  if (sg::cpu_capability() == "avx2") loop = avx2_loop;
  if (sg::cpu_capability() == "avx512")
    loop = bf16 && __builtin_cpu_supports("avx512bf16") != 0 ? bf16_loop : avx512_loop;
#endif
  if (loop == nullptr) return 0;
  const double seconds = shortest_seconds([=] {
#pragma omp parallel
    loop();
  });
  return loop() * sg::get_num_threads() / seconds;
}

/// Bytes read and written per second.
double measure_bandwidth() {
  constexpr std::int64_t count = 1 << 26;
  const Tensor values = sg::ones({count});
  return 2 * 4 * count / shortest_seconds([&] { values.mul_(1); });
}

struct Limits {
  double fp32 = measure_peak(false);
  double bf16 = measure_peak(true);
  double bandwidth = measure_bandwidth();
};

void add_case(const std::string& name, double floor_seconds,
              const std::function<std::function<void()>()>& prepare) {
  benchmark::RegisterBenchmark(name.c_str(),
                               [=](benchmark::State& state) {
                                 const std::function<void()> action = prepare();
                                 action();
                                 for ([[maybe_unused]] const auto iteration : state) action();
                                 state.counters["of_floor"] = {
                                     floor_seconds, benchmark::Counter::kIsIterationInvariantRate};
                               })
      ->UseRealTime()
      ->Unit(benchmark::kMillisecond);
}

using Tensors = std::vector<Tensor>;

/// Forward and backward of `op`, on random inputs.
void add_op(const std::string& name, double floor_seconds, sg::DType dtype,
            const std::vector<sg::Shape>& shapes, const std::function<Tensor(const Tensors&)>& op) {
  add_case(name + '/' + to_string(dtype), floor_seconds, [=] {
    Tensors inputs;
    for (const sg::Shape& shape : shapes)
      inputs.push_back(sg::randn(shape, {.dtype = dtype, .requires_grad = true}));
    return [=, grad = sg::ones_like(op(inputs))] {
      sg::autograd::grad({op(inputs)}, inputs, {.grad_outputs = {grad}});
    };
  });
}

/// GPT-2's shapes, for 1,024 tokens.
void add_kernels(const Limits& limits) {
  constexpr std::int64_t n = 1024;
  constexpr std::int64_t width = 768;
  constexpr std::int64_t vocab = 50257;
  for (const sg::DType dtype : {sg::float32, sg::bfloat16}) {
    const double peak = dtype == sg::float32 ? limits.fp32 : limits.bf16;
    const auto arithmetic = [=](double operations) { return peak > 0 ? operations / peak : 0; };
    const auto moving = [&](double elements) {
      return elements * static_cast<double>(element_size(dtype)) / limits.bandwidth;
    };
    add_op("linear_gelu", arithmetic(6.0 * n * width * 4 * width), dtype,
           {{n, width}, {4 * width, width}, {4 * width}}, [](const Tensors& x) {
             return sg::linear(x[0], x[1], x[2], sg::Activation::gelu_tanh);
           });
    // Forward and backward have seven products, including the recomputed scores. The causal mask
    // halves the work of each.
    add_op("attention", arithmetic(7.0 * n * n * width), dtype,
           std::vector<sg::Shape>(3, {1, 12, n, 64}), [](const Tensors& x) {
             return sg::scaled_dot_product_attention(x[0], x[1], x[2], {.is_causal = true});
           });
    add_op("layer_norm", moving(5.0 * 32 * n * width), dtype, {{32 * n, width}, {width}, {width}},
           [](const Tensors& x) { return sg::layer_norm(x[0], {width}, x[1], x[2]); });
    add_op("cross_entropy", moving(3.0 * n * vocab), dtype, {{n, vocab}},
           [](const Tensors& x) { return sg::cross_entropy(x[0], sg::arange(n)); });
  }
  add_case("adamw", 7.0 * 4 * vocab * width / limits.bandwidth, [] {
    const Tensor weight = sg::randn({vocab, width}, {.requires_grad = true});
    weight.set_grad(weight);
    return [optimizer = std::make_shared<sg::optim::AdamW>(Tensors{weight})] { optimizer->step(); };
  });
}

void small_op_with_backward(benchmark::State& state) {
  constexpr int chain = 100;
  const Tensor x = sg::ones({4}, {.requires_grad = true});
  while (state.KeepRunningBatch(chain)) {
    Tensor y = x;
    for (int i = 0; i < chain; ++i) y = sg::tanh(y);
    y.backward(x);
  }
}

}  // namespace

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  const Limits limits;
  benchmark::AddCustomContext("fp32_flops", std::to_string(limits.fp32));
  benchmark::AddCustomContext("bf16_flops", std::to_string(limits.bf16));
  benchmark::AddCustomContext("bytes_per_second", std::to_string(limits.bandwidth));
  add_kernels(limits);
  benchmark::RegisterBenchmark("small_op_with_backward", small_op_with_backward);
  benchmark::RunSpecifiedBenchmarks();
}
