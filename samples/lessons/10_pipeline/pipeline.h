#pragma once

#include "grading/lesson.h"

// Stages and microbatches are numbered from 0, and there is at least one of each.

/// The forward or the backward of one microbatch on one stage.
struct Action {
  bool backward;
  int microbatch;
};

/// What one stage does in a step, in order. It has every forward and every backward once, and takes
/// the microbatches in rising order in both directions.
using Schedule = std::vector<Action>;

/// All forwards, and then all backwards. It is the same for every stage.
Schedule gpipe(int microbatches);

/// A stage holds a microbatch from its forward to its backward. This schedule runs a forward if one
/// is left and the stage holds fewer than `stages - stage`, and otherwise a backward.
Schedule one_forward_one_backward(int stage, int stages, int microbatches);

/// Element [s][i] is the earliest tick at which stage s can start action i of `schedules[s]`, if
/// the step starts at tick 0. On stage s a forward takes `ticks[s]`, and a backward twice that. An
/// action needs the one before it on its own stage to have ended. A forward also needs its
/// microbatch's forward on the stage before, and a backward its backward on the stage after, if
/// there is such a stage. Messages take no time, and the schedules never wait for each other in a
/// circle.
std::vector<std::vector<int>> start_ticks(const std::vector<Schedule>& schedules,
                                          const std::vector<int>& ticks);

/// What one rank has of the model and of the batch. Tensors are float32 and contiguous.
struct Stage {
  /// The number of samples in each microbatch, which is at least 1. Every stage knows them.
  std::vector<std::int64_t> rows;
  /// The input of `layers` for microbatch i has the shape [rows[i], input_width].
  std::int64_t input_width;
  /// This stage's part of the model. It keeps the number of rows, and may change the width.
  std::function<Tensor(const Tensor& input)> layers;
  /// Only on the first stage: the microbatches. They need no gradient, and must stay as they are.
  Tensors inputs;
  /// Only on the last stage: the mean loss of a microbatch's samples, from the result of `layers`.
  std::function<Tensor(const Tensor& output, int microbatch)> loss;
};

/// Runs one step as stage `world.rank()` of `world.size()`. `schedule` is this stage's GPipe or
/// 1F1B, and is followed exactly. The step adds to the gradients of this stage's parameters those
/// of the mean loss of all samples. The last stage returns that loss, and the others 0. A
/// microbatch costs one message to each neighbour, and all of them have been sent when the function
/// returns.
double run_stage(const Stage& stage, const Schedule& schedule, const ProcessGroup& world);
