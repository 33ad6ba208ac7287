#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "shardgrad/autograd/modes.h"
#include "shardgrad/autograd/tensor.h"
#include "shardgrad/core/trace.h"

// How an op enters the graph. Forward opens an `Op`, computes, and gives `Op::finish` a closure.
// The engine later calls that closure with a `Backward`. Start at the example above `Op`.
namespace shardgrad {
namespace detail {
struct Node;
class Pass;

/// What a tensor was computed from. Dropout and `rand_like` use this to choose between random
/// numbers for each sample and one set of numbers for the whole batch.
enum class Source : std::uint8_t {
  unknown,
  parameters,  ///< parameters alone, so it is the same for all samples
  drawn,       ///< one random draw, changed only element by element
  other,
  samples,  ///< a loader's samples, perhaps among other things
};

}  // namespace detail

/// The backward pass, and the means to write, check and draw differentiable ops.
namespace autograd {

/// What an op's backward function works with. Inputs, outputs and saved tensors go by position.
class Backward {
 public:
  /// The gradient of an output; zeros if backward did not reach that output. The backward function
  /// may overwrite it.
  const Tensor& grad(std::size_t output = 0);
  /// Whether this output has a gradient. Ask before calling `grad`, which makes zeros otherwise.
  bool has_grad(std::size_t output) const;
  /// A tensor that was given to `Op::save`, without its history. They count from 0 across calls.
  const Tensor& saved(std::size_t index) const;
  /// Whether this pass wants a gradient for the input. If not, there is no need to compute one.
  bool needs_grad(std::size_t input) const;
  /// Adds to an input's gradient, if the input needs one. `grad` is summed over the dimensions
  /// along which the input was broadcast, and converted to the input's dtype.
  void add_grad(std::size_t input, Tensor grad);

 private:
  friend detail::Pass;
  friend detail::Access;
  Backward(detail::Pass& pass, const detail::Node& node) : pass_(pass), node_(node) {}

  detail::Pass& pass_;
  const detail::Node& node_;
  std::vector<Tensor> grads_;
  std::vector<Tensor> saved_;
  /// Gradients that `add_grad` took without a copy while the backward function still held them.
  /// Their versions show whether the function wrote to one afterwards, which is an error.
  std::vector<std::pair<Tensor, std::uint64_t>> lent_;
};

/// Records one differentiable op, the library's or a user's:
///
///     Tensor cube(const Tensor& x) {
///       autograd::Op op("cube", {x});
///       op.save({x});
///       return op.finish(x * x * x, [](autograd::Backward& back) {
///         back.add_grad(0, back.grad() * 3 * pow(back.saved(0), 2));
///       });
///     }
///
/// From the constructor until `finish`, other ops record nothing and autocast is off. Those ops
/// still handle split tensors, in forward and in backward, but reading a split tensor's memory
/// throws.
class [[nodiscard]] Op {
 public:
  /// Begins an op. `name` appears in errors and traces. Undefined inputs keep their positions, and
  /// all other inputs must be on one device.
  Op(std::string_view name, std::span<const Tensor> inputs);
  Op(std::string_view name, std::initializer_list<Tensor> inputs)
      : Op(name, std::span(inputs.begin(), inputs.size())) {}
  Op(const Op&) = delete;
  Op& operator=(const Op&) = delete;
  ~Op() { restore_modes(); }

  /// Whether a gradient is being recorded for this input. Use it to save only what backward needs.
  bool needs_grad(std::size_t input) const;
  /// Keeps tensors for backward, which throws if they have been changed in place by then.
  void save(std::initializer_list<Tensor> tensors);

  /// Ends the op, and returns its result, or results, linked into the graph. `backward` is called
  /// later with a `Backward&`, so it must capture by value.
  template <class Function>
  Tensor finish(Tensor output, Function backward) {
    attach({&output, 1}, node_ ? BackwardFunction(std::move(backward)) : nullptr);
    return output;
  }
  template <class Function>
  std::vector<Tensor> finish(std::vector<Tensor> outputs, Function backward) {
    attach(outputs, node_ ? BackwardFunction(std::move(backward)) : nullptr);
    return outputs;
  }

 private:
  friend detail::Access;
  using BackwardFunction = std::function<void(Backward&)>;
  void attach(std::span<Tensor> outputs, BackwardFunction backward);
  void restore_modes();

  std::string name_;
  TraceScope span_{name_, "op"};
  std::shared_ptr<detail::Node> node_;  // null if no input needs a gradient
  detail::Modes outer_;
  detail::RunningOp running_{name_};
  // The position and the `Tag::term` of each input that has a term.
  std::vector<std::pair<std::size_t, Tensor>> terms_;
  detail::Source source_ = detail::Source::unknown;
  std::int64_t drawn_elements_ = 0;
  std::shared_ptr<const std::string> adapted_in_;  // see TensorImpl
  bool pure_ = false;
  bool finished_ = false;
  bool infinity_allowed_ = false;
};

}  // namespace autograd
}  // namespace shardgrad
