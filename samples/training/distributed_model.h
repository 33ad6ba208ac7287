#pragma once

#include <shardgrad/shardgrad.h>

#include <functional>

#include "training/require.h"

namespace samples {

/// A model that can be cut into stages and split by tensors says how.
template <class Model>
concept Splittable = requires {
  Model::pipeline_plan();
  Model::tensor_plan();
};

/// This rank's part of a model, whatever its class and its layout.
class DistributedModel {
 public:
  template <class Model>
  DistributedModel(const sg::dist::Parallel<Model>& model, sg::dist::Mesh mesh,
                   const sg::dist::Pipeline& pipeline)
      : module_(model.shared()), mesh_(std::move(mesh)), pipeline_(pipeline) {
    stage_ = [model, stage = pipeline.stage()](const sg::Tensor& x, const sg::Tensor& targets) {
      if constexpr (Splittable<Model>) {
        return model(stage, x, targets);
      } else {
        return targets.defined() ? model(x, targets) : model(x);
      }
    };
    step_ = [model, pipeline](std::int64_t microbatches,
                              const sg::dist::Pipeline::Forward& forward) {
      pipeline.step(model, microbatches, forward);
    };
  }

  template <class Model = sg::nn::Module>
  Model& module() const {
    return dynamic_cast<Model&>(*module_);
  }
  /// The ranks that take different samples.
  const sg::dist::ProcessGroup& data_group() const { return mesh_["dp"]; }
  bool has_loss() const { return pipeline_.stage().last; }
  /// Of the ranks that compute the same loss, one reports it.
  bool reports_loss() const { return has_loss() && mesh_["tp"].rank() == 0; }

  /// This rank's stage, on what it `received` if it is not the first. The last gives the mean loss.
  sg::Tensor stage(const sg::Tensor& received, const sg::Tensor& inputs,
                   const sg::Tensor& targets) const {
    return stage_(received.defined() ? received : inputs, targets);
  }
  void step(std::int64_t microbatches, const sg::dist::Pipeline::Forward& forward) const {
    step_(microbatches, forward);
  }
  /// The mean loss, or without targets the logits, on every stage.
  sg::Tensor infer(const sg::Tensor& inputs, const sg::Tensor& targets = {}) const {
    return pipeline_.evaluate(
        [&](const sg::Tensor& received) { return stage(received, inputs, targets); });
  }

 private:
  std::shared_ptr<sg::nn::Module> module_;
  sg::dist::Mesh mesh_;
  sg::dist::Pipeline pipeline_;
  std::function<sg::Tensor(const sg::Tensor&, const sg::Tensor&)> stage_;
  std::function<void(std::int64_t, const sg::dist::Pipeline::Forward&)> step_;
};

}  // namespace samples
