#pragma once

#include <concepts>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "shardgrad/distributed/groups/mesh.h"
#include "shardgrad/distributed/strategies/data_parallel/data_parallel.h"
#include "shardgrad/distributed/strategies/ddp.h"
#include "shardgrad/distributed/strategies/fsdp/fsdp.h"
#include "shardgrad/distributed/strategies/pipeline/pipeline.h"
#include "shardgrad/distributed/strategies/tensor_parallel/tensor_parallel.h"
#include "shardgrad/distributed/training/layout.h"

namespace shardgrad::detail {
struct Microbatches;
}

namespace shardgrad::training {

/// How a model may be divided. Data parallelism needs none of it.
struct ModelPlan {
  /// The layers that `Layout::tp` splits.
  dist::TensorPlan tensor;
  /// Where `Layout::pp` cuts the model. Its `forward` must then take a `dist::Stage` first.
  dist::PipelinePlan pipeline;
  /// FSDP's units, if its default does not suit.
  dist::WrapPolicy units;
  /// Where `Layout::cp` and `Layout::sequence_parallel` begin to split the positions.
  dist::SequencePlan sequence;

  /// From the static functions `T::tensor_plan()`, `T::pipeline_plan()` and `T::sequence_plan()`,
  /// where `T` has them.
  template <class T>
  static ModelPlan of() {
    ModelPlan plan;
    if constexpr (requires { T::tensor_plan(); }) plan.tensor = T::tensor_plan();
    if constexpr (requires { T::pipeline_plan(); }) plan.pipeline = T::pipeline_plan();
    if constexpr (requires {
                    { T::sequence_plan() } -> std::convertible_to<dist::SequencePlan>;
                  })
      plan.sequence = T::sequence_plan();
    return plan;
  }
};

/// This rank's part of a model, whatever the model's class. `distribute` makes one.
class DistributedModel {
 public:
  /// The model itself, for its parameters, its state dict and its mode.
  nn::Module& module() const { return *module_; }
  /// The layout that was given to `distribute`.
  const Layout& layout() const { return layout_; }
  /// Where this rank's parameters are, and where its inputs must be.
  Device device() const { return device_; }
  /// All ranks of the job.
  const dist::ProcessGroup& world() const { return world_; }
  /// The ranks that take different samples. Give this group to a `DataLoader`.
  const dist::ProcessGroup& data_group() const { return mesh_["dp"]; }
  /// This rank's pipeline stage, which without a pipeline is the whole model.
  const dist::Stage& stage() const { return pipeline_.stage(); }
  /// Several ranks may work on the same samples. This is true on just one of them, in the last
  /// stage, so that a sum of losses over all ranks counts each sample once.
  bool reports_loss() const;

  /// Forward and backward of the layout's microbatches, after which the gradients are averaged.
  /// `loss` calls the model and returns the weighted loss of one microbatch. In a pipeline only the
  /// last stage has an output, so on the others `loss` ends at its call of the model.
  /// An exact layout refuses it, and needs `compute_gradients`.
  void step(const std::function<Tensor(std::int64_t microbatch)>& loss) const;
  /// Runs `score` as `step` runs `loss`, but once and without gradients. Every stage gets its
  /// result.
  Tensor evaluate(const std::function<Tensor()>& score) const;
  /// Whether `DataParallel` has averaged a scalar output over its replicas since the last call.
  bool has_averaged_a_scalar() const;

 protected:
  DistributedModel(const Layout& layout, const dist::ProcessGroup& world);

  /// Makes the model, and puts it under the layout's strategies.
  template <class T>
  dist::Parallel<T> build(const std::function<nn::Handle<T>()>& make, const ModelPlan& plan) {
    dist::Parallel<T> model = wrap(make, plan);
    adopt(model.shared());
    step_ = [model, pipeline = pipeline_](std::int64_t count, const dist::Pipeline::Forward& each) {
      pipeline.step(model, count, each);
    };
    return model;
  }
  /// Calls `forward` on `input`, or on what the stage before has sent.
  Tensor call_stage(const Tensor& input, const std::function<Tensor(const Tensor&)>& forward) const;
  /// Throws if the layout has a pipeline, which needs a `forward` that takes a `dist::Stage`.
  void expect_one_stage() const;

 private:
  friend detail::Microbatches;
  struct Calls;

  template <class T>
  dist::Parallel<T> wrap(const std::function<nn::Handle<T>()>& make, const ModelPlan& plan) {
    const auto make_if_it_fits = [&] {
      nn::Handle<T> fresh = make();
      check_size(*fresh);
      return fresh;
    };
    if (strategy_ == "dp")
      return dist::DataParallel<T>(make_if_it_fits, layout_.devices_for(world_));
    const nn::Handle<T> model = make_if_it_fits();
    split(*model, plan);
    attach_strategy(model.shared(), plan);
    return dist::Parallel<T>(model);
  }
  void check_size(const nn::Module& model) const;
  void split(nn::Module& model, const ModelPlan& plan);
  dist::FSDPOptions sharding(const ModelPlan& plan) const;
  void attach_strategy(const std::shared_ptr<nn::Module>& model, const ModelPlan& plan);
  /// Splits what the stage before has sent, which arrives whole.
  Tensor with_split_positions(const Tensor& received) const;
  void sum_in_order(const std::shared_ptr<nn::Module>& model, const ModelPlan& plan);
  void run_microbatches(std::int64_t count, const std::function<Tensor(std::int64_t)>& loss) const;
  void adopt(std::shared_ptr<nn::Module> model);
  Tensor run_until_output(const Tensor& received, const std::function<Tensor()>& loss) const;

  Layout layout_;
  std::shared_ptr<const void> same_bits_;
  dist::ProcessGroup world_;
  std::string strategy_;
  Device device_;
  dist::Mesh mesh_;
  dist::Pipeline pipeline_;
  std::shared_ptr<Calls> calls_;
  std::shared_ptr<detail::OrderedSum> ordered_;
  std::shared_ptr<nn::Module> module_;
  std::function<void(std::int64_t, const dist::Pipeline::Forward&)> step_;
  std::int64_t positions_dim_ = 0;
};

/// A `T` under a layout. It is called like the model, and computes in the layout's precision.
template <class T>
class Distributed : public DistributedModel, public dist::Parallel<T> {
 public:
  Distributed(const Layout& layout, const dist::ProcessGroup& world,
              const std::function<nn::Handle<T>()>& make, const ModelPlan& plan)
      : DistributedModel(layout, world), dist::Parallel<T>(build(make, plan)) {}

  /// A `forward` that takes a `dist::Stage` first is given this rank's. Outside `step`, a pipeline
  /// runs all its stages without gradients, and each of them gets the output.
  template <class... Arguments>
  auto operator()(Arguments&&... arguments) const {
    std::optional<Autocast> precision;
    if (layout().dtype() != float32) precision.emplace(layout().dtype());
    if constexpr (requires(T& model, const dist::Stage& part) {
                    { model.forward(part, arguments...) } -> std::same_as<Tensor>;
                  }) {
      return call_with_stage(arguments...);
    } else {
      expect_one_stage();
      return dist::Parallel<T>::operator()(std::forward<Arguments>(arguments)...);
    }
  }

 private:
  Tensor call_with_stage(const Tensor& input, auto&... others) const {
    return call_stage(input, [&](const Tensor& x) {
      return dist::Parallel<T>::operator()(stage(), x, others...);
    });
  }
};

/// A collective that makes the model `T(arguments...)` and applies the layout to it.
template <class T, class... Arguments>
  requires std::derived_from<T, nn::Module>
Distributed<T> distribute(const Layout& layout, const dist::ProcessGroup& world,
                          const Arguments&... arguments) {
  return {layout, world, [&] { return nn::make<T>(arguments...); }, ModelPlan::of<T>()};
}

/// A collective that applies the layout to the model that `make()` returns. `make` may freeze or
/// replace parts of the model first.
template <std::invocable Factory,
          class T = std::remove_cvref_t<decltype(*std::declval<const Factory&>()())>>
Distributed<T> distribute(const Layout& layout, const dist::ProcessGroup& world,
                          const Factory& make, const ModelPlan& plan = ModelPlan::of<T>()) {
  return {layout, world, make, plan};
}

}  // namespace shardgrad::training
