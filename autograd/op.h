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

namespace shardgrad {
namespace detail {
struct Node;
class Pass;

/// What a tensor was computed from, as far as that shows which random numbers it should meet.
enum class Source : std::uint8_t {
  unknown,
  parameters,  ///< alone, so it is the same for all samples
  drawn,       ///< one random draw, changed only element by element
  other,
  samples,  ///< of a loader, among other things
};

}  // namespace detail

namespace autograd {

/// What an op's backward function works with. Inputs, outputs and saved tensors go by position.
class Backward {
 public:
  /// The gradient of an output; zeros if backward did not reach that one. It may be overwritten.
  const Tensor& grad(std::size_t output = 0);
  bool has_grad(std::size_t output) const;
  const Tensor& saved(std::size_t index) const;
  bool needs_grad(std::size_t input) const;
  /// Adds to an input's gradient, if it needs one. Broadcasting and dtype are undone on the way.
  void add_grad(std::size_t input, Tensor grad);

 private:
  friend detail::Pass;
  friend detail::Access;
  Backward(detail::Pass& pass, const detail::Node& node) : pass_(pass), node_(node) {}

  detail::Pass& pass_;
  const detail::Node& node_;
  std::vector<Tensor> grads_;
  std::vector<Tensor> saved_;
  /// Gradients that were added without a copy and can still be written to, with their versions.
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
/// Until `finish`, other ops record nothing and autocast is off. They still follow how tensors are
/// split, forward and backward; reading a split tensor's memory throws.
class [[nodiscard]] Op {
 public:
  /// Undefined inputs keep their positions. The others must be on one device.
  Op(std::string_view name, std::span<const Tensor> inputs);
  Op(std::string_view name, std::initializer_list<Tensor> inputs)
      : Op(name, std::span(inputs.begin(), inputs.size())) {}
  Op(const Op&) = delete;
  Op& operator=(const Op&) = delete;
  ~Op() { restore_modes(); }

  bool needs_grad(std::size_t input) const;
  /// Keeps tensors for backward, which throws if they have been changed in place by then.
  void save(std::initializer_list<Tensor> tensors);

  /// Gives the result its history. `backward` runs later, so it captures by value.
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
  std::vector<std::pair<std::size_t, Tensor>> terms_;  // of the inputs that have one
  detail::Source source_ = detail::Source::unknown;
  std::int64_t drawn_elements_ = 0;
  std::shared_ptr<const std::string> adapted_in_;  // see TensorImpl
  bool pure_ = false;
  bool finished_ = false;
  bool infinity_allowed_ = false;
};

}  // namespace autograd
}  // namespace shardgrad
