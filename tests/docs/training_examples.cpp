// What the examples of docs/training.md and docs/exact.md take for granted, so that they compile.

#include <shardgrad/shardgrad.h>

#include <iostream>

namespace sg = shardgrad;

namespace training_page {

struct MyModel : sg::nn::Module {
  sg::Tensor forward(const sg::Tensor& x) const { return embedding(x); }

  sg::nn::Handle<sg::nn::Embedding> embedding = add<sg::nn::Embedding>("embedding", 4, 4);
};

sg::dist::Dataset training_set();
sg::dist::Dataset held_out_set();

#include "training_1.inc"

sg::training::Task mask_tokens(const sg::training::Distributed<MyModel>& model,
                               const sg::Tensor& inputs, const sg::Tensor& targets,
                               const sg::Tensor& mask) {
#include "training_2.inc"
  return {.data = data, .loss = loss};
}

void validate(const sg::training::Distributed<MyModel>& model, sg::optim::AdamW& optimizer,
              const sg::training::Settings& settings, const sg::training::LossFunction& loss) {
#include "training_3.inc"
}

void split(const sg::training::Layout& layout, const sg::dist::ProcessGroup& world) {
#include "training_4.inc"
}

void own_loop(const sg::dist::ProcessGroup& world) {
#include "training_5.inc"
}

void exact_loop(const sg::dist::ProcessGroup& world) {
#include "exact_1.inc"
}

}  // namespace training_page
