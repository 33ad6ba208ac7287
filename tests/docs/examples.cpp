// What the manual's examples take for granted, so that they compile. PAGE_N.inc is a page's Nth.

#include <shardgrad/shardgrad.h>

namespace sg = shardgrad;
using sg::Tensor;
using sg::dist::DataLoader;
using sg::dist::Dataset;
using sg::dist::ProcessGroup;
using sg::optim::AdamW;

#include "adding-an-op_1.inc"
#include "api_1.inc"

#include "decoders_1.inc"

Tensor decode(const sg::nn::Handle<Attention>& attention, const Tensor& prompt,
              const Tensor& next) {
#include "decoders_2.inc"
  return last;
}

struct StagedModel : sg::nn::Module {
  Tensor forward(const sg::dist::Stage& stage, const Tensor& x, const Tensor& targets) const;
};

void check_gradients() {
#include "adding-an-op_2.inc"
}

void accumulate(const sg::dist::DDP<Mlp>& model, AdamW& optimizer, DataLoader& loader) {
#include "distributed_1.inc"
}

void weigh(const ProcessGroup& world, const Tensor& x, const Tensor& y, std::int64_t tokens) {
#include "distributed_2.inc"
}

void slow_down(const ProcessGroup& world) {
#include "distributed_3.inc"
}

void split(const ProcessGroup& world, const sg::nn::Handle<StagedModel>& model,
           const Dataset& dataset) {
#include "layouts_1.inc"
}

void save(const ProcessGroup& world, AdamW& optimizer, DataLoader& loader) {
#include "checkpoints_1.inc"
}

void stop_on_a_signal(const ProcessGroup& world) {
  while (true) {
#include "checkpoints_2.inc"
  }
}

void trace(const ProcessGroup& world, const Tensor& x, const Tensor& y) {
#include "tracing_1.inc"
}

void use_a_card(const ProcessGroup& world, const Dataset& dataset) {
#include "cuda_1.inc"
}
