#pragma once

#include "shardgrad/distributed/training/trainer.h"

// These refuse a run before it takes the memory, since the system would kill it without a word.
// They count only what is certain to be needed, so a run that passes may still be too large.
namespace shardgrad::detail {

/// For a model whose parameters have no memory yet.
void check_weights_fit(const nn::Module& model, const training::Layout& layout,
                       const dist::ProcessGroup& world);

/// The same with the gradients, the optimizer's state and one batch.
void check_step_fits(const training::DistributedModel& model, const optim::Optimizer& optimizer,
                     const training::Settings& settings, const training::Task& task);

/// Of the weights and the optimizer's state.
std::int64_t least_checkpoint_bytes(const nn::Module& model, const optim::Optimizer& optimizer);

}  // namespace shardgrad::detail
