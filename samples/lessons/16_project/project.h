#pragma once

#include <memory>

#include "grading/lesson.h"
#include "models/gpt.h"

using Model = sg::nn::Handle<samples::Gpt>;

/// Where the model keeps one parameter. Its forward reads whatever `*tensor` then is, so assigning
/// a view of gathered weights lends it those, and assigning `Tensor()` takes them away.
struct Slot {
  Tensor* tensor;
  /// The index of its block, or -1 for the embeddings and the last norm.
  int block;
};

/// Every parameter's slot, in the order of `model.parameters()`. The head has none of its own,
/// because it reads the token embedding's.
inline std::vector<Slot> slots_of(const Model& model) {
  std::vector<Slot> slots{{&model->tokens->weight, -1}, {&model->positions->weight, -1}};
  for (int index = 0; index < model->blocks->size(); ++index) {
    const samples::GptBlock& block = *(*model->blocks)[index];
    for (Tensor* tensor :
         {&block.norm1->weight, &block.norm1->bias, &block.attention->in_proj_weight,
          &block.attention->in_proj_bias, &block.attention->out_proj->weight,
          &block.attention->out_proj->bias, &block.norm2->weight, &block.norm2->bias,
          &block.up->weight, &block.up->bias, &block.down->weight, &block.down->bias})
      slots.push_back({tensor, index});
  }
  slots.insert(slots.end(), {{&model->norm->weight, -1}, {&model->norm->bias, -1}});
  return slots;
}

struct AdamWSettings {
  double beta1;
  double beta2;
  double eps;
  /// Of the parameters with two dimensions. Biases and norms do not decay.
  double weight_decay;
};

/// A GPT whose weights, gradients and optimizer state are divided among the ranks. Every rank makes
/// one, and all ranks call the same member functions in the same order.
class ShardedGpt {
 public:
  /// Takes over `model`, which has the same float32 weights on every rank, and no dropout.
  ShardedGpt(const Model& model, const ProcessGroup& world, const AdamWSettings& settings);
  ~ShardedGpt();

  /// The whole parameters, in their own shapes and in the order of `slots_of`.
  Tensors full_weights() const;

  /// Runs forward and backward. `ids` and `targets` are this rank's rows of the batch, as int64
  /// [rows, positions]. Each rank has at least one row; how many differs between ranks and between
  /// calls. Returns on every rank the mean loss of the whole batch, and adds that loss's gradient
  /// to the gradients.
  double backward(const Tensor& ids, const Tensor& targets);

  // These three are called only if there has been a `backward` since the last `step`.

  /// The whole gradients, laid out as `full_weights` is.
  Tensors full_gradients() const;

  /// Returns the 2-norm of all the whole gradients together, and multiplies them by
  /// min(1, max_norm / (norm + 1e-6)).
  double clip(double max_norm);

  /// One step of AdamW at this learning rate. The next `backward` starts from gradients of 0.
  void step(double rate);

 private:
  /// Yours to define, in project.cpp.
  struct State;
  std::unique_ptr<State> state_;
};
