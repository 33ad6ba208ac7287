#include "shardgrad/kernels/cpu/onednn.h"

#include <omp.h>

#include <array>
#include <map>
#include <oneapi/dnnl/dnnl.hpp>
#include <unordered_map>

#include "shardgrad/kernels/cpu/simd.h"

namespace shardgrad::kernels::cpu {
namespace {

/// Primitives are not thread-safe, so each thread keeps its own.
struct Session {
  struct Plan {
    dnnl::matmul primitive;
    std::unordered_map<int, dnnl::memory> arguments;
  };
  using Key = std::array<std::int64_t, 12>;
  static constexpr std::size_t most_plans = 1024;  // shapes that change every step must not leak

  dnnl::engine engine{dnnl::engine::kind::cpu, 0};
  dnnl::stream stream{engine};
  std::map<Key, Plan> plans;
};

dnnl::memory::desc describe(const Array& matrix) {
  using Type = dnnl::memory::data_type;
  return {{matrix.size(0), matrix.size(1)},
          matrix.dtype() == bfloat16 ? Type::bf16 : Type::f32,
          {matrix.stride(0), matrix.stride(1)}};
}

Session::Plan make_plan(const dnnl::engine& engine, const Array& a, const Array& b, const Sink& out,
                        const Array& bias) {
  dnnl::primitive_attr attributes;
  if (out.accumulate) {
    dnnl::post_ops add_to_output;
    add_to_output.append_sum();
    attributes.set_post_ops(add_to_output);
  }
  const auto bias_row =
      bias.defined() ? describe(bias.view({1, bias.numel()})) : dnnl::memory::desc();
#if DNNL_VERSION_MAJOR >= 3
  const dnnl::matmul::primitive_desc chosen(engine, describe(a), describe(b), bias_row,
                                            describe(out.array), attributes);
#else
  const dnnl::matmul::primitive_desc chosen(
      {describe(a), describe(b), bias_row, describe(out.array)}, attributes, engine);
#endif
  Session::Plan plan{dnnl::matmul(chosen), {}};
  plan.arguments[DNNL_ARG_SRC] = dnnl::memory(describe(a), engine, nullptr);
  plan.arguments[DNNL_ARG_WEIGHTS] = dnnl::memory(describe(b), engine, nullptr);
  plan.arguments[DNNL_ARG_DST] = dnnl::memory(describe(out.array), engine, nullptr);
  if (bias.defined()) plan.arguments[DNNL_ARG_BIAS] = dnnl::memory(bias_row, engine, nullptr);
  return plan;
}

void run_primitive(const Array& a, const Array& b, const Sink& out, const Array& bias) {
  thread_local Session session;
  const Session::Key key{a.size(0),
                         a.size(1),
                         b.size(1),
                         a.stride(0),
                         a.stride(1),
                         b.stride(0),
                         b.stride(1),
                         static_cast<int>(a.dtype()),
                         static_cast<int>(out.array.dtype()),
                         static_cast<int>(out.accumulate),
                         static_cast<int>(bias.defined()),
                         omp_get_max_threads()};
  auto found = session.plans.find(key);
  if (found == session.plans.end()) {
    if (session.plans.size() == Session::most_plans) session.plans.clear();
    found = session.plans.emplace(key, make_plan(session.engine, a, b, out, bias)).first;
  }
  auto& [primitive, arguments] = found->second;
  arguments[DNNL_ARG_SRC].set_data_handle(a.bytes().data());
  arguments[DNNL_ARG_WEIGHTS].set_data_handle(b.bytes().data());
  arguments[DNNL_ARG_DST].set_data_handle(out.array.bytes().data());
  if (bias.defined()) arguments[DNNL_ARG_BIAS].set_data_handle(bias.bytes().data());
  primitive.execute(session.stream, arguments);
  session.stream.wait();
}

void run_sgemm(const Array& a, const Array& b, const Sink& out) {
  const auto transposed = [](const Array& matrix) { return matrix.stride(1) == 1 ? 'N' : 'T'; };
  const auto leading = [](const Array& matrix) {
    return matrix.stride(matrix.stride(1) == 1 ? 0 : 1);
  };
  const dnnl::status status = dnnl::sgemm(
      transposed(a), transposed(b), a.size(0), b.size(1), a.size(1), 1, a.data<float>(), leading(a),
      b.data<float>(), leading(b), out.accumulate ? 1 : 0, out.array.data<float>(), b.size(1));
  dnnl::error::wrap_c_api(static_cast<dnnl_status_t>(status), "sgemm failed");
}

}  // namespace

bool onednn_multiplies(DType dtype) {
#ifdef __x86_64__
  constexpr unsigned level = dnnl_cpu_isa_avx512_core_bf16;
  if (dtype == bfloat16) return (dnnl_get_effective_cpu_isa() & level) == level;
#endif
  return dtype == float32 && isa() == Isa::avx512;
}

void onednn_matmul(const Array& a, const Array& b, const Sink& out, const Array& bias) {
  // sgemm is the faster for a transposed `a`, as in a weight's gradient, and needs no plan when
  // the threads each have matrices of their own.
  const bool plain = a.dtype() == float32 && !bias.defined();
  try {
    plain && (a.stride(1) != 1 || omp_in_parallel() != 0) ? run_sgemm(a, b, out)
                                                          : run_primitive(a, b, out, bias);
  } catch (const dnnl::error& error) {
    detail::fail("matmul: oneDNN failed on {} and {}: {}", a.shape(), b.shape(), error.what());
  }
}

}  // namespace shardgrad::kernels::cpu
