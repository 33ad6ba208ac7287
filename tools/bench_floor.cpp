// Measures the floor of a `bench` workload, which is a lower bound on its step time: the time of
// its matrix products alone, each computed in the fastest of several ways on this machine. The
// operands stay in cache where they fit, and one way rearranges them before the clock starts, so no
// real step can be quite as quick.

#include <fmt/core.h>
#include <shardgrad/shardgrad.h>

#include <chrono>
#include <oneapi/dnnl/dnnl.hpp>

namespace {

namespace sg = shardgrad;
using sg::Tensor;
using Way = std::function<void()>;

struct Layer {
  std::int64_t count;
  std::int64_t in;
  std::int64_t out;
  bool frozen = false;
  bool has_input_gradient = true;
};

struct Workload {
  std::int64_t tokens;
  std::vector<Layer> layers;
  /// Attention's operations: two products in forward and four in backward, over unmasked scores.
  double attention_flop = 0;
};

Workload transformer(std::int64_t batch, std::int64_t length, std::int64_t blocks,
                     std::int64_t width, std::int64_t vocab, bool causal) {
  return {batch * length,
          {{blocks, width, 3 * width},
           {blocks, width, width},
           {blocks, width, 4 * width},
           {blocks, 4 * width, width},
           {1, width, vocab}},
          static_cast<double>((causal ? 6 : 12) * blocks * batch * length * length * width)};
}

Workload workload_named(const std::string& name) {
  if (name == "mlp") return {32, {{1, 784, 256, false, false}, {1, 256, 256}, {1, 256, 10}}};
  if (name == "gpt-tiny") return transformer(12, 64, 4, 128, 256, true);
  if (name == "transformer") return transformer(8, 128, 6, 512, 10000, false);
  if (name == "gpt2") return transformer(1, 1024, 12, 768, 50257, true);
  // Decoding reads every weight once, from memory, so they count as one matrix.
  if (name == "llama-decode") return {1, {{1, 576, 134'479'872 / 576, true, false}}};
  Workload llama = transformer(2, 256, 30, 576, 49152, true);
  llama.layers = {
      {60, 576, 576}, {60, 576, 192}, {60, 576, 1536}, {30, 1536, 576}, {1, 576, 49152}};
  if (name == "llama") return llama;
  for (Layer& layer : llama.layers) layer.frozen = true;
  llama.layers.insert(
      llama.layers.end(),
      {{180, 576, 16}, {30, 1536, 16}, {90, 16, 576}, {60, 16, 192}, {60, 16, 1536}});
  return llama;
}

/// oneDNN's product. With `prepared`, it chooses the layout of `b`, and `a` is made row-major.
Way with_onednn(Tensor a, const Tensor& b, bool prepared) {
  using dnnl::memory;
  static const dnnl::engine engine(dnnl::engine::kind::cpu, 0);
  static dnnl::stream stream(engine);
  const auto type = a.dtype() == sg::float32 ? memory::data_type::f32 : memory::data_type::bf16;
  const auto describe = [&](const Tensor& x) {
    return memory({{x.size(0), x.size(1)}, type, {x.strides()[0], x.strides()[1]}}, engine,
                  x.data_ptr());
  };
  if (prepared) a = a.contiguous();
  const Tensor out = sg::empty({a.size(0), b.size(1)}, {.dtype = a.dtype()});
  const memory left = describe(a);
  const memory result = describe(out);
  memory plain = describe(b);
  const memory::desc wanted =
      prepared ? memory::desc({b.size(0), b.size(1)}, type, memory::format_tag::any)
               : plain.get_desc();
#if DNNL_VERSION_MAJOR >= 3
  const dnnl::matmul::primitive_desc chosen(engine, left.get_desc(), wanted, result.get_desc());
#else
  const dnnl::matmul::primitive_desc chosen({left.get_desc(), wanted, result.get_desc()}, engine);
#endif
  memory right = prepared ? memory(chosen.weights_desc(), engine) : plain;
  if (prepared) dnnl::reorder(plain, right).execute(stream, plain, right);
  return [=, product = dnnl::matmul(chosen), alive = std::array{a, b, out}] {
    product.execute(stream,
                    {{DNNL_ARG_SRC, left}, {DNNL_ARG_WEIGHTS, right}, {DNNL_ARG_DST, result}});
    stream.wait();
  };
}

Way with_sgemm(const Tensor& a, const Tensor& b) {
  return [=, out = sg::empty({a.size(0), b.size(1)})] {
    const auto order = [](const Tensor& x) { return x.is_contiguous() ? 'N' : 'T'; };
    const auto leading = [](const Tensor& x) { return x.size(x.is_contiguous() ? 1 : 0); };
    dnnl::sgemm(order(a), order(b), a.size(0), b.size(1), a.size(1), 1, a.data_ptr<float>(),
                leading(a), b.data_ptr<float>(), leading(b), 0, out.data_ptr<float>(), b.size(1));
  };
}

/// Each way's median seconds. The ways take turns, because a machine's speed drifts over time.
std::vector<double> time_in_turns(const std::vector<Way>& ways, double flop) {
  const auto rounds = static_cast<int>(std::clamp(2e10 / flop, 3.0, 25.0));
  std::vector<std::vector<double>> times(ways.size());
  for (int round = -1; round < rounds; ++round) {
    for (std::size_t i = 0; i < ways.size(); ++i) {
      const auto started = std::chrono::steady_clock::now();
      ways[i]();
      const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - started;
      if (round >= 0) times[i].push_back(elapsed.count());
    }
  }
  std::vector<double> medians;
  for (std::vector<double>& own : times) {
    std::ranges::sort(own);
    medians.push_back(own[own.size() / 2]);
  }
  return medians;
}

struct Totals {
  double flop = 0;
  double floor = 0;
  double ours = 0;
  double best_rate = 0;

  void add(std::int64_t count, const Tensor& a, const Tensor& b) {
    const double each = 2 * static_cast<double>(a.numel() * b.size(1));
    std::vector<Way> ways{[=] { sg::matmul(a, b); }};
    // Where the CPU cannot multiply bfloat16, the floor is that of float32.
    const bool native = a.dtype() == sg::bfloat16 &&
                        (dnnl_get_effective_cpu_isa() & dnnl_cpu_isa_avx512_core_bf16) ==
                            dnnl_cpu_isa_avx512_core_bf16;
    const auto usable = [&](const Tensor& x) {
      if (native) return x;
      return x.is_contiguous() ? x.to(sg::float32)
                               : x.transpose(0, 1).to(sg::float32).transpose(0, 1);
    };
    for (const bool prepared : {false, true})
      ways.push_back(with_onednn(usable(a), usable(b), prepared));
    if (!native) ways.push_back(with_sgemm(usable(a), usable(b)));

    const std::vector<double> seconds = time_in_turns(ways, each);
    fmt::print("{:4} x {:6} {:6} {:6} ", count, a.size(0), a.size(1), b.size(1));
    for (const double one : seconds) fmt::print(" {:8.0f}", each / one / 1e9);
    fmt::print("\n");
    flop += static_cast<double>(count) * each;
    ours += static_cast<double>(count) * seconds[0];
    floor += static_cast<double>(count) * std::ranges::min(seconds);
    best_rate = std::max(best_rate, each / std::ranges::min(seconds));
  }
};

void measure(const std::string& name, sg::DType dtype) {
  const Workload workload = workload_named(name);
  const auto values = [&](std::int64_t rows, std::int64_t columns) {
    return sg::rand({rows, columns}, {.dtype = dtype});
  };
  fmt::print("count    rows  depth columns     ours   oneDNN prepared    sgemm, in GFLOP/s\n");
  Totals totals;
  for (const Layer& layer : workload.layers) {
    const Tensor x = values(workload.tokens, layer.in);
    const Tensor weight = values(layer.out, layer.in);
    const Tensor grad = values(workload.tokens, layer.out);
    totals.add(layer.count, x, weight.transpose(0, 1));
    if (layer.has_input_gradient) totals.add(layer.count, grad, weight);
    if (!layer.frozen) totals.add(layer.count, grad.transpose(0, 1), x);
  }
  const double attention = workload.attention_flop / totals.best_rate;
  fmt::print(R"({{"gflop": {:.4f}, "floor_ms": {:.4f}, "with_our_products_ms": {:.4f}}})"
             "\n",
             (totals.flop + workload.attention_flop) / 1e9, 1e3 * (totals.floor + attention),
             1e3 * (totals.ours + attention));
}

}  // namespace

int main(int argc, char** argv) {
  std::string workload;
  sg::training::Layout layout{.device = "cpu"};
  sg::training::CommandLine flags(
      "Times a workload's matrix products alone, and prints a line of JSON.");
  flags.choice("workload", workload, "As in bench",
               {"mlp", "gpt-tiny", "transformer", "gpt2", "llama", "llama-lora", "llama-decode"});
  flags.choice("--precision", layout.precision, "Of the operands", {"fp32", "bf16"});
  flags.integer("--threads", layout.threads, "By default all");
  if (const auto status = flags.parse(argc, argv)) return *status;
  return layout.run([&](sg::dist::ProcessGroup& /*world*/) { measure(workload, layout.dtype()); });
}
