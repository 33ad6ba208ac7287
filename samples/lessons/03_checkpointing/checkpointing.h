#pragma once

#include "grading/lesson.h"

using Function = std::function<Tensor(const Tensor&)>;

/// One layer, or several in a row. `parameters` lists, once each, the leaves that `forward` uses
/// beside its argument. All of them need gradients, and there may be none.
struct Segment {
  Function forward;
  Tensors parameters;
};

/// Returns `segment.forward(x)`, but keeps only `x` for backward, which runs the segment once more.
/// Backward adds the same to every leaf's gradient as after a plain call, also if `x` needs none.
/// The caller's `segment` may be gone by then. `x` goes through `Op::save` and `back.saved`.
Tensor recompute(const Segment& segment, const Tensor& x);

/// Runs `layers` in order: the first `lengths[0]` as one recomputed segment, the next `lengths[1]`
/// as another, and so on. The lengths are positive and add up to the number of layers, and no two
/// layers share a parameter. The caller's vectors may be gone before backward.
Tensor run_in_segments(const std::vector<Segment>& layers, const std::vector<int>& lengths,
                       Tensor x);

/// Positive lengths that add up to `depth`, and make the peak as low as it can be. The peak is the
/// largest i + kept * (the length of segment i), with i counted from 1. `depth` is 1 to 100, and
/// `kept`, the number of activations that a layer keeps for backward, is at least 1.
std::vector<int> plan(int depth, int kept);

/// Returns a function that calls `function` with the same random numbers every time. Which numbers
/// those are follows from the library's generator at the time of `repeatable`. Whatever is drawn
/// after a call does not repeat what was drawn before.
Function repeatable(const Function& function);
