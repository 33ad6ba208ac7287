#include "shardgrad/kernels/cuda/cudnn_graph.h"

#include "shardgrad/core/cuda/runtime.h"

#ifdef SHARDGRAD_WITH_CUDNN

#define NV_CUDNN_FRONTEND_USE_DYNAMIC_LOADING
#define CUDNN_FRONTEND_SKIP_JSON_LIB
#include <cudnn_frontend.h>
#include <dlfcn.h>

/// Where the front end looks up cuDNN's functions.
void* cudnn_frontend::cudnn_dlhandle = nullptr;

namespace shardgrad::kernels::cuda {
namespace {

namespace fe = cudnn_frontend;
using GraphTensor = std::shared_ptr<fe::graph::Tensor_attributes>;

constexpr const char* soname = "libcudnn.so.9";

struct Api {
  // A null handle means the program's own symbols, which is right if cuDNN was linked statically.
  Api() { fe::cudnn_dlhandle = dlopen(soname, RTLD_NOW | RTLD_NOLOAD); }

  detail::VendorLibrary library{soname, "cudnnBackendExecute"};
  SHARDGRAD_VENDOR_FUNCTION(library, cudnnCreate);
  SHARDGRAD_VENDOR_FUNCTION(library, cudnnGetErrorString);
  SHARDGRAD_VENDOR_FUNCTION(library, cudnnGetVersion);
  SHARDGRAD_VENDOR_FUNCTION(library, cudnnSetStream);
};

const Api& api() {
  static const Api loaded;
  return loaded;
}

void check_cudnn(cudnnStatus_t status, const char* call) {
  if (status != CUDNN_STATUS_SUCCESS)
    detail::fail("cuDNN: {} failed: {}", call, api().cudnnGetErrorString(status));
}

/// The front end reports some failures by its result and others by throwing.
template <class Step>
void attempt(const char* what, const Step& step) {
  std::string reason;
  try {
    fe::error_t status = step();
    if (status.is_good()) return;
    reason = status.get_message();
  } catch (const std::runtime_error& error) {
    reason = error.what();
  }
  detail::fail("cuDNN: {}: {}", what, reason);
}

/// cuDNN brings a CUDA runtime of its own, so it would take a simulated card's stream and memory to
/// the real driver.
void check_driver_knows(detail::Gpu& gpu) {
  const detail::VendorLibrary driver("libcuda.so.1", "cuPointerGetAttribute");
  SHARDGRAD_VENDOR_FUNCTION(driver, cuPointerGetAttribute);  // NOLINT(*-identifier-naming)
  unsigned type = 0;
  const CUresult status = cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                                                reinterpret_cast<CUdeviceptr>(gpu.index_fault()));
  detail::check(status == CUDA_SUCCESS, "cuDNN: NVIDIA's driver does not run the device {}",
                gpu.properties().name);
}

/// Attention's tensors, in the order of the arguments of `CudnnGraph::run`.
enum class Id : std::uint8_t {
  query = 1,
  key,
  value,
  out,
  stats,
  grad,
  query_grad,
  key_grad,
  value_grad
};

void place(fe::graph::Tensor_attributes& tensor, Id id, const HeadsLayout& layout) {
  tensor.set_uid(static_cast<std::int64_t>(id))
      .set_dim({layout.shape.begin(), layout.shape.end()})
      .set_stride({layout.strides.begin(), layout.strides.end()});
  if (id == Id::stats) tensor.set_data_type(fe::DataType_t::FLOAT);
}

void add_attention(fe::graph::Graph& graph, const AttentionLayout& layout, AttentionPass pass) {
  const auto input = [&](Id id, const HeadsLayout& where) {
    fe::graph::Tensor_attributes tensor;
    place(tensor, id, where);
    return graph.tensor(tensor);
  };
  const auto output = [](const GraphTensor& tensor, Id id, const HeadsLayout& where) {
    place(tensor->set_output(true), id, where);
  };
  const GraphTensor query = input(Id::query, layout.query);
  const GraphTensor key = input(Id::key, layout.key);
  const GraphTensor value = input(Id::value, layout.value);
  Shape shape = layout.query.shape;
  shape[3] = layout.value.shape[3];
  const HeadsLayout out = HeadsLayout::by_position(shape);
  shape[3] = 1;
  const HeadsLayout stats{shape, detail::contiguous_strides(shape)};

  if (pass == AttentionPass::forward) {
    fe::graph::SDPA_attributes options;
    options.set_attn_scale(layout.scale).set_causal_mask(layout.causal).set_generate_stats(true);
    const auto results = graph.sdpa(query, key, value, options);
    output(results[0], Id::out, out);
    output(results[1], Id::stats, stats);
    return;
  }
  fe::graph::SDPA_backward_attributes options;
  options.set_attn_scale(layout.scale)
      .set_causal_mask(layout.causal)
      .set_deterministic_algorithm(pass == AttentionPass::deterministic_backward);
  const auto grads = graph.sdpa_backward(query, key, value, input(Id::out, out),
                                         input(Id::grad, out), input(Id::stats, stats), options);
  output(grads[0], Id::query_grad, layout.gradient_of(layout.query));
  output(grads[1], Id::key_grad, layout.gradient_of(layout.key));
  output(grads[2], Id::value_grad, layout.gradient_of(layout.value));
}

void add_convolution(fe::graph::Graph& graph, const ConvolutionProblem& problem,
                     ConvolutionPass pass) {
  const std::array shapes{problem.x_shape(), problem.weight_shape(), problem.out_shape()};
  enum Place : std::uint8_t { x, weight, out };
  const auto describe = [&](fe::graph::Tensor_attributes& tensor, Place which) -> auto& {
    const Shape& shape = shapes.at(which);
    const Shape strides = detail::contiguous_strides(shape);
    return tensor.set_uid(which + 1)
        .set_dim({shape.begin(), shape.end()})
        .set_stride({strides.begin(), strides.end()});
  };
  const auto input = [&](Place which) {
    fe::graph::Tensor_attributes tensor;
    return graph.tensor(describe(tensor, which));
  };
  const auto output = [&](const GraphTensor& tensor, Place which) {
    describe(tensor->set_output(true), which);
  };
  // cuDNN finds the number of groups from the channels of x and of the weight.
  const auto sliding = [&windows = problem.windows](auto options) {
    return options.set_padding({windows.rows.padding, windows.columns.padding})
        .set_stride({windows.rows.stride, windows.columns.stride})
        .set_dilation({windows.rows.dilation, windows.columns.dilation});
  };
  if (pass == ConvolutionPass::out) {
    output(graph.conv_fprop(input(x), input(weight), sliding(fe::graph::Conv_fprop_attributes())),
           out);
  } else if (pass == ConvolutionPass::x_grad) {
    output(graph.conv_dgrad(input(out), input(weight), sliding(fe::graph::Conv_dgrad_attributes())),
           x);
  } else {
    output(graph.conv_wgrad(input(out), input(x), sliding(fe::graph::Conv_wgrad_attributes())),
           weight);
  }
}

fe::DataType_t cudnn_type(DType dtype) {
  if (dtype == float32) return fe::DataType_t::FLOAT;
  return dtype == float16 ? fe::DataType_t::HALF : fe::DataType_t::BFLOAT16;
}

/// Which of cuDNN's engines may run a graph.
struct Engines {
  std::vector<fe::HeurMode_t> sources{fe::HeurMode_t::A};
  std::vector<fe::NumericalNote_t> barred;
};

class FrontEndGraph final : public CudnnGraph {
 public:
  FrontEndGraph(const CudnnTarget& target, DType dtype, bool forward, const Engines& engines,
                const std::function<void(fe::graph::Graph&)>& add_nodes)
      : handle_(target.handle) {
    graph_.set_io_data_type(cudnn_type(dtype))
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT)
        .set_sm_version(target.compute_capability);
    if (handle_ == nullptr) {
      const auto card = std::make_shared<fe::DeviceProperties>();
      attempt("cannot read the card's profile",
              [&] { return card->deserialize({target.profile.begin(), target.profile.end()}); });
      graph_.set_device_properties(card);
    }
    const char* refusal =
        forward ? "the forward graph is not supported" : "the backward graph is not supported";
    attempt(refusal, [&] {
      add_nodes(graph_);
      return graph_.validate();
    });
    attempt(refusal, [&] { return graph_.build_operation_graph(handle_); });
    attempt(refusal, [&] { return graph_.create_execution_plans(engines.sources); });
    graph_.deselect_numeric_notes(engines.barred);
    attempt(refusal, [&] { return graph_.check_support(); });
  }

  std::int64_t compile() override {
    if (!workspace_bytes_) {
      std::int64_t bytes = 0;
      attempt("cannot compile the graph", [&] {
        fe::error_t status = graph_.build_plans();
        // The front end's own message gives no cause.
        if (status.is_bad()) status.err_msg += " " + fe::detail::get_last_error_string_();
        return status;
      });
      attempt("cannot size the workspace", [&] { return graph_.get_workspace_size(bytes); });
      workspace_bytes_ = bytes;
    }
    return *workspace_bytes_;
  }

  void run(std::span<void* const> tensors, void* workspace) override {
    std::unordered_map<std::int64_t, void*> by_id;
    std::int64_t id = 1;
    for (void* tensor : tensors) by_id[id++] = tensor;
    attempt("the graph failed", [&] { return graph_.execute(handle_, by_id, workspace); });
  }

 private:
  cudnnHandle_t handle_;
  fe::graph::Graph graph_;
  std::optional<std::int64_t> workspace_bytes_;
};

}  // namespace

CudnnTarget open_cudnn(detail::Gpu& gpu) {
  check_driver_knows(gpu);
  // With an older cuDNN, the front end's backward loads a second CUDA runtime, which can fail in
  // the middle of a step.
  detail::check(api().cudnnGetVersion() > 91500, "cuDNN: 9.15.1 or later is needed, found {}",
                api().cudnnGetVersion());
  cudnnHandle_t handle = nullptr;
  check_cudnn(api().cudnnCreate(&handle), "cudnnCreate");
  check_cudnn(api().cudnnSetStream(handle, gpu.stream()), "cudnnSetStream");
  return {gpu.properties().compute_capability, handle};
}

std::unique_ptr<CudnnGraph> CudnnGraph::make(const CudnnTarget& target,
                                             const AttentionLayout& layout, AttentionPass pass) {
  api();  // load cuDNN first: the front end never retries a failed look-up
  return std::make_unique<FrontEndGraph>(
      target, layout.dtype, pass == AttentionPass::forward, Engines{},
      [&](fe::graph::Graph& graph) { add_attention(graph, layout, pass); });
}

std::unique_ptr<CudnnGraph> CudnnGraph::make(const CudnnTarget& target,
                                             const ConvolutionProblem& problem,
                                             ConvolutionPass pass, bool tf32) {
  api();
  using enum fe::NumericalNote_t;
  Engines engines{{fe::HeurMode_t::A, fe::HeurMode_t::FALLBACK},
                  {NONDETERMINISTIC, DOWN_CONVERT_INPUTS, REDUCED_PRECISION_REDUCTION}};
  if (problem.dtype == float32 && !tf32) engines.barred.push_back(TENSOR_CORE);
  return std::make_unique<FrontEndGraph>(
      target, problem.dtype, pass == ConvolutionPass::out, engines,
      [&](fe::graph::Graph& graph) { add_convolution(graph, problem, pass); });
}

}  // namespace shardgrad::kernels::cuda

#else

namespace shardgrad::kernels::cuda {

constexpr const char* absence = "this build has no cuDNN: CMake found no cudnn.h or no front end";

CudnnTarget open_cudnn(detail::Gpu&) { throw Error(absence); }

std::unique_ptr<CudnnGraph> CudnnGraph::make(const CudnnTarget&, const AttentionLayout&,
                                             AttentionPass) {
  throw Error(absence);
}

std::unique_ptr<CudnnGraph> CudnnGraph::make(const CudnnTarget&, const ConvolutionProblem&,
                                             ConvolutionPass, bool) {
  throw Error(absence);
}

}  // namespace shardgrad::kernels::cuda

#endif
