#pragma once

#include "shardgrad/distributed/training/trainer.h"

// These refuse a run before it takes the memory, since the system would kill it without a word.
// They count only what is certain to be needed, so a run that passes may still be too large.
namespace shardgrad::detail {

/// Throws if the weights would not fit. Call it before the parameters have memory.
void check_weights_fit(const nn::Module& model, const training::Layout& layout,
                       const dist::ProcessGroup& world);

/// Throws if the weights, the gradients, the optimizer's state and one batch would not fit.
void check_step_fits(const training::DistributedModel& model, const optim::Optimizer& optimizer,
                     const training::Settings& settings, const training::Task& task);

/// A lower bound on a checkpoint's size: the weights and the optimizer's moments.
std::int64_t least_checkpoint_bytes(const nn::Module& model, const optim::Optimizer& optimizer);

}  // namespace shardgrad::detail
