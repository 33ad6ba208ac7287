#pragma once

#include <functional>
#include <optional>

#include "shardgrad/autograd/serialize.h"
#include "shardgrad/autograd/tensor.h"
#include "shardgrad/core/memory.h"

// State that follows a parameter, however that is divided among the ranks.
namespace shardgrad {
namespace ops {

/// Zeros that are divided among the ranks as `parameter` is, for an optimizer or an average of the
/// weights. Compute on the result's `local()`, which matches the parameter's `local()` and
/// `grad()`. In a state dict the result is saved in parts, and loads under any layout. Its dtype is
/// by default the parameter's, or float32 for a 16-bit parameter.
Tensor state_like(const Tensor& parameter, std::optional<DType> dtype = {});

/// Overwrites each tensor of `state` with this rank's part of the one that `saved` has under its
/// name. It changes nothing, and throws, if names or shapes differ.
void load_state(const StateDict& state, const StateDict& saved);

/// A copy that later training leaves alone. Sharded tensors stay sharded, and nothing is sent.
StateDict snapshot(StateDict state);

}  // namespace ops
using namespace ops;

/// What optimizers and strategies are built from, beside hooks, ops and collectives.
namespace sharding {

/// A key for maps, which is equal for two tensors exactly if they are `is_same`.
const void* identity(const Tensor& tensor);
/// Whether one is a view of the other, or both are views of a third.
bool shares_memory(const Tensor& a, const Tensor& b);
/// Chooses where `memory_stats` counts the tensor's memory.
void count_as(const Tensor& tensor, MemoryKind kind);

/// Whether the tensor belongs to another pipeline stage.
bool is_elsewhere(const Tensor& tensor);
/// Whether two pipeline stages hold the tensor, as they do a tied embedding.
bool is_tied(const Tensor& tensor);
/// Whether tensor parallelism gave the ranks parts of different sizes.
bool is_split_unevenly(const Tensor& tensor);
/// A tensor of the parameter's full shape, of which this rank has `local`, without a copy.
Tensor placed_like(const Tensor& parameter, const Tensor& local);
/// Overwrites this rank's part of `tensor` with the same elements of `whole`.
void assign(const Tensor& tensor, const Tensor& whole);
/// Gives this rank's part of a parameter new values. `values` may be that part itself, after a
/// kernel has changed it. The call still counts as a write, so that gathered copies are refreshed.
void set_local(const Tensor& parameter, const Tensor& values);
/// Changes a leaf's dtype and device for everyone who holds it.
void convert(const Tensor& tensor, DType dtype, Device device);

/// What `take_over_gradient` calls as a parameter's gradient is made. Either may be empty.
struct GradientCallbacks {
  /// Backward, or `set_grad`, is about to write to the gradient.
  std::function<void()> before_write;
  /// A backward pass has added all that it has to the gradient.
  std::function<void()> accumulated;
};

/// Says that the caller will average this parameter's gradient. A user's post-accumulate hooks
/// should see that average, so from now on they wait for `run_gradient_hooks`.
void take_over_gradient(const Tensor& parameter, GradientCallbacks callbacks = {});
/// Runs the post-accumulate hooks that `take_over_gradient` holds back. Call it after averaging.
void run_gradient_hooks(const Tensor& parameter);
/// Whether `take_over_gradient` has been called for the parameter. A second call would throw.
bool is_taken_over(const Tensor& parameter);

}  // namespace sharding
}  // namespace shardgrad
