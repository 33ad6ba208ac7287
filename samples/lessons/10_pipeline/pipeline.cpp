// The handout is docs/course/10_pipeline.md, and pipeline.h says what each function must do.

#include "pipeline.h"

#include <algorithm>
#include <utility>

// BEGIN HELPERS
namespace {

/// The two schedules differ only in how many microbatches a stage may hold.
Schedule holding_at_most(int most, int microbatches) {
  Schedule schedule;
  for (int forwards = 0, backwards = 0; backwards < microbatches;) {
    const bool has_room = forwards < microbatches && forwards - backwards < most;
    schedule.push_back({.backward = !has_room, .microbatch = has_room ? forwards++ : backwards++});
  }
  return schedule;
}

/// What a stage keeps of a microbatch between its forward and its backward.
struct Held {
  Tensor input;
  Tensor output;  // on the last stage, the weighted loss
  sg::dist::Work sending_output;
};

}  // namespace
// END HELPERS

Schedule gpipe(int microbatches) {
  // BEGIN SOLUTION
  return holding_at_most(microbatches, microbatches);
  // END SOLUTION
}

Schedule one_forward_one_backward(int stage, int stages, int microbatches) {
  // BEGIN SOLUTION
  return holding_at_most(stages - stage, microbatches);
  // END SOLUTION
}

std::vector<std::vector<int>> start_ticks(const std::vector<Schedule>& schedules,
                                          const std::vector<int>& ticks) {
  // BEGIN SOLUTION
  const int stages = static_cast<int>(schedules.size());
  std::vector<std::vector<int>> starts(stages);
  std::vector<int> free_at(stages);
  // For each stage, the ends of the actions that have been placed, by microbatch.
  std::vector<std::vector<int>> forward_ends(stages);
  std::vector<std::vector<int>> backward_ends(stages);
  for (bool placed = true; std::exchange(placed, false);) {
    for (int stage = 0; stage < stages; ++stage) {
      if (starts[stage].size() == schedules[stage].size()) continue;
      const auto [backward, microbatch] = schedules[stage][starts[stage].size()];
      auto& ends = backward ? backward_ends : forward_ends;
      const int source = backward ? stage + 1 : stage - 1;
      int start = free_at[stage];
      if (source >= 0 && source < stages) {
        if (microbatch >= std::ssize(ends[source])) continue;
        start = std::max(start, ends[source][microbatch]);
      }
      starts[stage].push_back(start);
      free_at[stage] = start + (backward ? 2 : 1) * ticks[stage];
      ends[stage].push_back(free_at[stage]);
      placed = true;
    }
  }
  return starts;
  // END SOLUTION
}

double run_stage(const Stage& stage, const Schedule& schedule, const ProcessGroup& world) {
  // BEGIN SOLUTION
  const bool first = world.rank() == 0;
  const bool last = world.rank() == world.size() - 1;
  double samples = 0;
  for (const std::int64_t rows : stage.rows) samples += rows;
  std::vector<Held> held(stage.rows.size());
  sg::dist::Work sending_gradient;
  double loss = 0;

  const auto forward = [&](int index) {
    auto& [input, output, sending_output] = held[index];
    if (first) {
      input = stage.inputs[index];
    } else {
      input = sg::empty({stage.rows[index], stage.input_width});
      world.recv(input, world.rank() - 1);
      input.requires_grad_();
    }
    output = stage.layers(input);
    if (last) {
      output = stage.loss(output, index) * (stage.rows[index] / samples);
      loss += output.item();
    } else {
      // The next stage may be sending a gradient to this one, so this send must not wait.
      sending_output = world.send_async(output, world.rank() + 1);
    }
  };
  const auto backward = [&](int index) {
    auto [input, output, sending_output] = std::exchange(held[index], {});
    const Tensor gradient = sg::ones_like(output);
    if (!last) world.recv(gradient, world.rank() + 1);
    sending_output.wait();
    output.backward(gradient);
    if (first) return;
    sending_gradient.wait();
    sending_gradient = world.send_async(input.grad(), world.rank() - 1);
  };

  for (const Action& action : schedule)
    action.backward ? backward(action.microbatch) : forward(action.microbatch);
  sending_gradient.wait();
  return loss;
  // END SOLUTION
}
