#include <array>
#include <vector>

#include "shardgrad/core/cuda.h"
#include "shardgrad/kernels/cuda/cudnn_graph.h"
#include "shardgrad/kernels/cuda/plan_cache.h"
#include "shardgrad/kernels/cuda/vendor_alignment.h"
#include "shardgrad/kernels/launch.h"

namespace shardgrad::kernels::cuda {
namespace {

/// A card's compiled convolutions.
class CudnnConvolutions {
 public:
  explicit CudnnConvolutions(Gpu& gpu) {
    try {
      target_ = open_cudnn(gpu);
    } catch (const Error& error) {
      absence_ = error.what();
    }
  }

  std::string objection(const ConvolutionProblem& problem) {
    const std::scoped_lock lock(mutex_);
    return graphs_for(problem).objection;
  }

  void run(const Convolution& kernel, std::span<void* const> tensors) {
    const std::scoped_lock lock(mutex_);
    const Graphs& graphs = graphs_for(kernel.problem);
    detail::check(graphs.objection.empty(), "conv2d: cannot use cuDNN: {}", graphs.objection);
    CudnnGraph& graph = *graphs.by_pass.at(static_cast<std::size_t>(kernel.pass));
    const Array workspace({graph.compile()}, uint8, kernel.x.device());
    graph.run(tensors, workspace.bytes().data());
  }

 private:
  /// A graph for each pass, or why there are none.
  struct Graphs {
    std::vector<std::unique_ptr<CudnnGraph>> by_pass;
    std::string objection;
  };

  const Graphs& graphs_for(const ConvolutionProblem& problem) {
    const bool tf32 = shardgrad::cuda::allow_tf32();
    return graphs_.find({problem, tf32}, [&] {
      Graphs graphs{.objection = absence_};
      if (!absence_.empty()) return graphs;
      try {
        // All three are compiled now, while the op can still choose to do without cuDNN.
        using enum ConvolutionPass;
        for (const ConvolutionPass pass : {out, x_grad, weight_grad})
          graphs.by_pass.emplace_back(CudnnGraph::make(target_, problem, pass, tf32))->compile();
      } catch (const Error& error) {
        graphs.objection = error.what();
      }
      return graphs;
    });
  }

  CudnnTarget target_{};
  std::string absence_;
  std::mutex mutex_;  // a handle serves one thread at a time
  PlanCache<std::pair<ConvolutionProblem, bool>, Graphs> graphs_{256};
};

}  // namespace

std::string cudnn_objection(Gpu& gpu, const ConvolutionProblem& problem) {
  if (problem.dtype == bfloat16 && gpu.properties().compute_capability < 80)
    return "the card has no bfloat16";
  return state_of<CudnnConvolutions>(gpu).objection(problem);
}

void run(Gpu& gpu, const Convolution& kernel) {
  // The result is a fresh array and so aligned, but an operand may be a view.
  const auto aligned = [](const Array& x) { return starts_aligned(x) ? x : clone(x, x.dtype()); };
  const Array x = aligned(kernel.x);
  const Array weight = aligned(kernel.weight);
  const Array out = aligned(kernel.out);
  const std::array<void*, 3> tensors{x.bytes().data(), weight.bytes().data(), out.bytes().data()};
  state_of<CudnnConvolutions>(gpu).run(kernel, tensors);
  if (kernel.bias.defined()) write(kernel.bias.view({kernel.bias.numel(), 1, 1}), {out, true});
}

}  // namespace shardgrad::kernels::cuda
