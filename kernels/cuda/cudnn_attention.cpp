#include <cmath>
#include <vector>

#include "shardgrad/kernels/cuda/cudnn_graph.h"
#include "shardgrad/kernels/cuda/plan_cache.h"
#include "shardgrad/kernels/cuda/vendor_alignment.h"
#include "shardgrad/kernels/launch.h"
#include "shardgrad/kernels/same_bits.h"

namespace shardgrad::kernels::cuda {
namespace {

constexpr std::size_t attention_plans_kept = 64;
/// The deterministic backward keeps the gradient of all scores in its workspace. This limit admits
/// GPT-2 with 64 sequences of 1,024 positions; beyond it, saving memory matters more.
constexpr std::int64_t largest_deterministic_workspace = std::int64_t{2} << 30;

/// A dimension of size 1 can have any stride, so it gets one that cuDNN accepts.
HeadsLayout layout_of(const Array& x) {
  HeadsLayout layout = HeadsLayout::by_position(x.shape());
  for (std::int64_t dim = 0; dim < x.dim(); ++dim) {
    if (x.size(dim) > 1) layout.strides[dim] = x.stride(dim);
  }
  return layout;
}

/// The input's own layout if cuDNN can read that, as it can the thirds of a packed projection.
HeadsLayout readable_layout(const Array& x) {
  const HeadsLayout own = layout_of(x);
  bool readable = starts_aligned(x) && own.strides[3] == 1;
  for (std::int64_t dim = 0; dim < 3; ++dim) {
    readable = readable && own.strides[dim] >= x.size(3) &&
               own.strides[dim] * element_size(x.dtype()) % access_bytes == 0;
  }
  return readable ? own : HeadsLayout::by_position(x.shape());
}

AttentionLayout layout_of(const AttentionProblem& problem) {
  const auto read_in_place = [](const Array& x) {
    return starts_aligned(x) && readable_layout(x) == layout_of(x);
  };
  return {problem.query.dtype(),
          readable_layout(problem.query),
          readable_layout(problem.key),
          readable_layout(problem.value),
          static_cast<float>(problem.scale),
          problem.causal,
          problem.packing() > 0 && read_in_place(problem.query) && read_in_place(problem.key)};
}

/// The tensors of one call, in the graph's order. One that does not lie as the graph expects is
/// replaced by a copy laid out by position.
class Arguments {
 public:
  Arguments(const AttentionProblem& problem, const AttentionLayout& layout) {
    read(problem.query, layout.query);
    read(problem.key, layout.key);
    read(problem.value, layout.value);
  }

  void read(const Array& x) { read(x, HeadsLayout::by_position(x.shape())); }
  void write(const Array& x, const HeadsLayout& layout) {
    if (!add(x, layout)) late_copies_.emplace_back(arrays_.back(), x);
  }
  /// cuDNN keeps one number for each query, in the first half of the array.
  void add_stats(const Array& stats) { arrays_.push_back(stats); }

  void run(CudnnGraph& graph) const {
    const Array workspace({graph.compile()}, uint8, arrays_[0].device());
    std::vector<void*> addresses;
    addresses.reserve(arrays_.size());
    for (const Array& x : arrays_) addresses.push_back(x.bytes().data());
    graph.run(addresses, workspace.bytes().data());
    for (const auto& [from, to] : late_copies_) copy(from, to);
  }

 private:
  void read(const Array& x, const HeadsLayout& layout) {
    if (!add(x, layout)) copy(x, arrays_.back());
  }

  /// Returns whether it added `x` itself.
  bool add(const Array& x, const HeadsLayout& layout) {
    const bool fits = starts_aligned(x) && layout_of(x) == layout;
    arrays_.push_back(
        fits ? x : Array(x.shape(), x.dtype(), x.device()).as_strided(x.shape(), layout.strides));
    return fits;
  }

  std::vector<Array> arrays_;
  std::vector<std::pair<Array, Array>> late_copies_;
};

/// Null if the workspace would be too large, or cuDNN has no such kernel.
std::unique_ptr<CudnnGraph> deterministic_backward(const CudnnTarget& target,
                                                   const AttentionLayout& layout) {
  const Shape& query = layout.query.shape;
  constexpr std::int64_t tile = 64;
  const std::int64_t scores = query[0] * query[1] * detail::round_up(query[2], tile) *
                              detail::round_up(layout.key.shape[2], tile);
  if (scores * element_size(layout.dtype) <= largest_deterministic_workspace) {
    try {
      return CudnnGraph::make(target, layout, AttentionPass::deterministic_backward);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): not every card and version has it
    }
  }
  return nullptr;
}

/// Both graphs, or why there are none.
struct AttentionPlan {
  std::unique_ptr<CudnnGraph> forward;
  std::unique_ptr<CudnnGraph> backward;
  std::string objection;
  bool repeats = true;  // bit for bit
};

AttentionPlan make_plan(const CudnnTarget& target, const AttentionLayout& layout) {
  try {
    AttentionPlan plan{CudnnGraph::make(target, layout, AttentionPass::forward),
                       deterministic_backward(target, layout)};
    plan.repeats = plan.backward != nullptr;
    if (!plan.repeats) plan.backward = CudnnGraph::make(target, layout, AttentionPass::backward);
    // Compiling forward now shows that cuDNN works here. Backward is compiled on its first use,
    // which inference never reaches.
    plan.forward->compile();
    return plan;
  } catch (const Error& error) {
    return {.objection = error.what()};
  }
}

class Cudnn {
 public:
  explicit Cudnn(Gpu& gpu) {
    try {
      target_ = open_cudnn(gpu);
    } catch (const Error& error) {
      absence_ = error.what();
    }
  }

  std::string objection(const AttentionLayout& layout) {
    const std::scoped_lock lock(mutex_);
    const AttentionPlan& plan = plan_for(layout);
    return plan.repeats || !same_bits_asked() ? plan.objection
                                              : "--exact needs a deterministic backward";
  }

  void run(const AttentionLayout& layout, std::unique_ptr<CudnnGraph> AttentionPlan::* graph,
           const Arguments& arguments) {
    const std::scoped_lock lock(mutex_);
    const AttentionPlan& plan = plan_for(layout);
    detail::check(plan.objection.empty(), "attention: cannot use cuDNN: {}", plan.objection);
    arguments.run(*(plan.*graph));
  }

 private:
  const AttentionPlan& plan_for(const AttentionLayout& layout) {
    return plans_.find(layout, [&] {
      return absence_.empty() ? make_plan(target_, layout) : AttentionPlan{.objection = absence_};
    });
  }

  CudnnTarget target_{};
  std::string absence_;
  std::mutex mutex_;  // a handle serves one thread at a time
  PlanCache<AttentionLayout, AttentionPlan> plans_{attention_plans_kept};
};

}  // namespace

std::string cudnn_objection(Gpu& gpu, const AttentionProblem& problem) {
  if (gpu.properties().compute_capability < 80)
    return fmt::format("cuDNN needs compute capability 8.0, which {} lacks", gpu.properties().name);
  const DType dtype = problem.query.dtype();
  if (element_size(dtype) != 2)
    return fmt::format("cuDNN needs float16 or bfloat16, not {}", dtype);
  if (problem.dropout > 0) return "cuDNN's dropout would draw other random numbers";
  if (problem.mask.defined()) return "cuDNN is given no mask but the causal one";
  if (problem.query.numel() == 0 || problem.value.numel() == 0) return "a tensor is empty";
  if (problem.query.size(2) == 1 || problem.key.size(2) == 1)
    return "cuDNN needs more than one query and more than one key";
  // Fused kernels may scale after they have masked and taken each row's maximum.
  const auto scale = static_cast<float>(problem.scale);
  if (!std::isnormal(scale) || scale < 0) return "cuDNN needs a positive, finite scale";
  return state_of<Cudnn>(gpu).objection(layout_of(problem));
}

void run_cudnn(Gpu& gpu, const Attention& kernel) {
  const AttentionLayout layout = layout_of(kernel.problem);
  Arguments arguments(kernel.problem, layout);
  arguments.write(kernel.problem.out, HeadsLayout::by_position(kernel.problem.out.shape()));
  arguments.add_stats(kernel.problem.stats);
  state_of<Cudnn>(gpu).run(layout, &AttentionPlan::forward, arguments);
}

void run_cudnn(Gpu& gpu, const AttentionBackward& kernel) {
  const AttentionLayout layout = layout_of(kernel.problem);
  Arguments arguments(kernel.problem, layout);
  arguments.read(kernel.problem.out);
  arguments.add_stats(kernel.problem.stats);
  arguments.read(kernel.grad);
  arguments.write(kernel.query_grad, layout.gradient_of(layout.query));
  arguments.write(kernel.key_grad, layout.gradient_of(layout.key));
  arguments.write(kernel.value_grad, layout.gradient_of(layout.value));
  state_of<Cudnn>(gpu).run(layout, &AttentionPlan::backward, arguments);
}

}  // namespace shardgrad::kernels::cuda
