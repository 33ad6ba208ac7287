#include "shardgrad/kernels/cpu/onednn.h"

#include <omp.h>

#include <array>
#include <map>
#include <oneapi/dnnl/dnnl.hpp>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "shardgrad/kernels/cpu/pairs.h"
#include "shardgrad/kernels/launch.h"

// Products and convolutions share this file, because oneDNN's header is slow to compile.
namespace shardgrad::kernels::cpu {
namespace {

/// Primitives are not thread-safe, so each thread keeps its own.
struct Session {
  static Session& current() {
    thread_local Session session;
    return session;
  }

  dnnl::engine engine{dnnl::engine::kind::cpu, 0};
  dnnl::stream stream{engine};
};

/// This thread's plan for a key and its number of compute threads. `make` makes a missing one.
template <class Key, class Make>
auto& plan_for(const Key& key, const Make& make) {
  constexpr std::size_t most_plans = 1024;  // shapes that change every step must not leak
  thread_local std::map<std::pair<Key, int>, decltype(make())> plans;
  const std::pair whole_key(key, omp_get_max_threads());
  const auto found = plans.find(whole_key);
  if (found != plans.end()) return found->second;
  if (plans.size() == most_plans) plans.clear();
  return plans.emplace(whole_key, make()).first->second;
}

dnnl::memory::data_type onednn_type(DType dtype) {
  return dtype == bfloat16 ? dnnl::memory::data_type::bf16 : dnnl::memory::data_type::f32;
}

dnnl::memory::desc describe(const Array& matrix) {
  return {{matrix.size(0), matrix.size(1)},
          onednn_type(matrix.dtype()),
          {matrix.stride(0), matrix.stride(1)}};
}

struct ProductPlan {
  dnnl::matmul primitive;
  std::unordered_map<int, dnnl::memory> arguments;
};

ProductPlan plan_product(const dnnl::engine& engine, const Array& a, const Array& b,
                         const Sink& out, const Array& bias) {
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
  ProductPlan plan{dnnl::matmul(chosen), {}};
  plan.arguments[DNNL_ARG_SRC] = dnnl::memory(describe(a), engine, nullptr);
  plan.arguments[DNNL_ARG_WEIGHTS] = dnnl::memory(describe(b), engine, nullptr);
  plan.arguments[DNNL_ARG_DST] = dnnl::memory(describe(out.array), engine, nullptr);
  if (bias.defined()) plan.arguments[DNNL_ARG_BIAS] = dnnl::memory(bias_row, engine, nullptr);
  return plan;
}

void run_primitive(const Array& a, const Array& b, const Sink& out, const Array& bias) {
  Session& session = Session::current();
  const std::array<std::int64_t, 11> key{a.size(0),
                                         a.size(1),
                                         b.size(1),
                                         a.stride(0),
                                         a.stride(1),
                                         b.stride(0),
                                         b.stride(1),
                                         static_cast<int>(a.dtype()),
                                         static_cast<int>(out.array.dtype()),
                                         static_cast<int>(out.accumulate),
                                         static_cast<int>(bias.defined())};
  auto& [primitive, arguments] =
      plan_for(key, [&] { return plan_product(session.engine, a, b, out, bias); });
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

/// oneDNN convolves fastest with the channels in blocks of a vector's width. So it chooses the
/// layout of each array, and the array is reordered on its way in or out.
struct ConvolutionPlan {
  struct Argument {
    int id;
    dnnl::memory plain;
    dnnl::memory chosen;    // the same as `plain` if that was oneDNN's choice
    dnnl::reorder reorder;  // empty if the two are the same
  };
  dnnl::primitive primitive;
  std::vector<Argument> arguments;  // x, the weight, the output and perhaps the bias
};

/// The index, in a plan's `arguments`, of the array that a pass writes.
std::size_t written_by(ConvolutionPass pass) {
  if (pass == ConvolutionPass::out) return 2;
  return pass == ConvolutionPass::x_grad ? 0 : 1;
}

template <class Primitive>
dnnl::primitive_desc choose_convolution(const Windows& windows, const auto& leading,
                                        const auto&... forward) {
  const auto& [rows, columns] = windows;
  const dnnl::memory::dims strides{rows.stride, columns.stride};
  const dnnl::memory::dims gaps{rows.dilation - 1, columns.dilation - 1};
  const dnnl::memory::dims padding{rows.padding, columns.padding};
  const dnnl::engine& engine = Session::current().engine;
  const auto choose = [&](const auto&... first) -> typename Primitive::primitive_desc {
#if DNNL_VERSION_MAJOR >= 3
    return {engine, first..., strides, gaps, padding, padding, forward...};
#else
    return {{first..., strides, gaps, padding, padding}, engine, forward...};
#endif
  };
  return std::apply(choose, leading);
}

ConvolutionPlan plan_convolution(const ConvolutionProblem& problem, ConvolutionPass pass,
                                 bool has_bias) {
  std::vector<Shape> shapes{problem.x_shape(), problem.weight_shape(), problem.out_shape()};
  if (has_bias) shapes.push_back({problem.out_channels});
  if (problem.groups > 1) {
    shapes[1][0] /= problem.groups;
    shapes[1].insert(0, problem.groups);
  }
  const auto list = [](const Shape& shape) {
    return dnnl::memory::dims(shape.begin(), shape.end());
  };
  std::array<dnnl::memory::desc, 4> any;
  for (std::size_t i = 0; i < shapes.size(); ++i)
    any.at(i) = {list(shapes[i]), onednn_type(problem.dtype), dnnl::memory::format_tag::any};

  const auto direct = dnnl::algorithm::convolution_direct;
  dnnl::primitive_desc chosen = choose_convolution<dnnl::convolution_forward>(
      problem.windows,
      std::tuple(dnnl::prop_kind::forward_training, direct, any[0], any[1], any[3], any[2]));
  const dnnl::convolution_forward::primitive_desc forward(chosen.get());
  const std::tuple backward(direct, any[0], any[1], any[2]);
  std::array ids{DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DST, DNNL_ARG_BIAS};
  if (pass == ConvolutionPass::x_grad) {
    chosen =
        choose_convolution<dnnl::convolution_backward_data>(problem.windows, backward, forward);
    ids = {DNNL_ARG_DIFF_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DIFF_DST};
  } else if (pass == ConvolutionPass::weight_grad) {
    chosen =
        choose_convolution<dnnl::convolution_backward_weights>(problem.windows, backward, forward);
    ids = {DNNL_ARG_SRC, DNNL_ARG_DIFF_WEIGHTS, DNNL_ARG_DIFF_DST};
  }

  const dnnl::engine& engine = Session::current().engine;
  ConvolutionPlan plan{dnnl::primitive(chosen), {}};
  for (std::size_t i = 0; i < shapes.size(); ++i) {
    const dnnl::memory::desc own(list(shapes[i]), onednn_type(problem.dtype),
                                 list(detail::contiguous_strides(shapes[i])));
    const dnnl::memory::desc wanted = chosen.query_md(dnnl::query::exec_arg_md, ids.at(i));
    const dnnl::memory plain(own, engine, nullptr);
    ConvolutionPlan::Argument argument{ids.at(i), plain, plain};
    if (wanted != own) {
      argument.chosen = dnnl::memory(wanted, engine, nullptr);
      argument.reorder = i == written_by(pass) ? dnnl::reorder(argument.chosen, plain)
                                               : dnnl::reorder(plain, argument.chosen);
    }
    plan.arguments.push_back(argument);
  }
  return plan;
}

void convolve(const ConvolutionProblem& problem, ConvolutionPass pass,
              const std::array<Array, 4>& arrays) {
  const bool has_bias = arrays[3].defined();
  ConvolutionPlan& plan = plan_for(std::tuple(problem, pass, has_bias),
                                   [&] { return plan_convolution(problem, pass, has_bias); });
  dnnl::stream& stream = Session::current().stream;
  std::unordered_map<int, dnnl::memory> by_id;
  std::vector<Array> reordered;
  for (std::size_t i = 0; i < plan.arguments.size(); ++i) {
    auto& [id, plain, chosen, reorder] = plan.arguments[i];
    plain.set_data_handle(arrays.at(i).bytes().data());
    by_id[id] = chosen;
    if (!reorder) continue;
    const Shape bytes{static_cast<std::int64_t>(chosen.get_desc().get_size())};
    chosen.set_data_handle(reordered.emplace_back(bytes, uint8, arrays[0].device()).bytes().data());
    if (i != written_by(pass)) reorder.execute(stream, plain, chosen);
  }
  plan.primitive.execute(stream, by_id);
  auto& result = plan.arguments[written_by(pass)];
  if (result.reorder) result.reorder.execute(stream, result.chosen, result.plain);
  stream.wait();
}

}  // namespace

void run(const Convolution& kernel) {
  // What the CPU cannot multiply is widened first, which gives the same products.
  ConvolutionProblem problem = kernel.problem;
  if (!onednn_multiplies(problem.dtype)) problem.dtype = float32;
  std::array arrays{kernel.x, kernel.weight, kernel.out, kernel.bias};
  const std::size_t written = written_by(kernel.pass);
  const Array result = arrays.at(written);
  if (result.dtype() != problem.dtype)
    arrays.at(written) = Array(result.shape(), problem.dtype, result.device());
  for (Array& array : arrays) array = cast(array, problem.dtype);
  try {
    convolve(problem, kernel.pass, arrays);
  } catch (const dnnl::error& error) {
    detail::fail("conv2d: oneDNN failed on input {} and weight {}: {}", problem.x_shape(),
                 problem.weight_shape(), error.what());
  }
  if (result.dtype() != problem.dtype) copy(arrays.at(written), result);
}

bool onednn_multiplies(DType dtype) {
  if (dtype == bfloat16) return has_bf16_instructions();
  return dtype == float32 && isa() == Isa::avx512;
}

void onednn_matmul(const Array& a, const Array& b, const Sink& out, const Array& bias) {
  // sgemm is the faster for a transposed `a`, as in a weight's gradient, and needs no plan when
  // the threads each have matrices of their own.
  // The primitive reads a row-major `b` where it lies, which halves its speed if that is large.
  const bool plain = a.dtype() == float32 && !bias.defined();
  const bool needs_packing = a.stride(1) != 1 || (b.stride(1) == 1 && b.numel() >= 1 << 20);
  try {
    plain && (needs_packing || omp_in_parallel() != 0) ? run_sgemm(a, b, out)
                                                       : run_primitive(a, b, out, bias);
  } catch (const dnnl::error& error) {
    detail::fail("matmul: oneDNN failed on {} and {}: {}", a.shape(), b.shape(), error.what());
  }
}

}  // namespace shardgrad::kernels::cpu
