#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>

#include "shardgrad/autograd/tensor.h"
#include "shardgrad/core/scoped.h"

// Modes change how ops behave: whether they record a graph, in which dtype they multiply, and what
// becomes of the tensors that they save. Each class here is a guard, as in `NoGrad no_grad;`. Its
// mode holds for the calling thread until the guard is destroyed, and then the old one returns.
namespace shardgrad {

/// Takes a tensor that an op saves for backward, and returns the function that brings it back.
using PackHook = std::function<std::function<Tensor()>(const Tensor&)>;

/// What `checkpoint` computes again in backward.
enum class Recompute : std::uint8_t {
  /// Every op. Only the function's arguments are kept.
  full,
  /// Every op but matrix products, attention and convolutions, whose results are kept.
  selective,
};

namespace detail {

class KeptResults;

struct RunningOp {
  std::string_view name;
  /// Whether the op has called a collective that took a tensor's term (see `Tag::term`).
  bool combines_by_hand = false;
};

/// One thread's modes.
struct Modes {
  bool grad = true;
  bool anomaly = false;
  std::optional<DType> autocast;
  const PackHook* pack = nullptr;
  /// The innermost op whose forward or backward is running.
  RunningOp* op = nullptr;
  bool recomputing = false;
  /// The policy of a `checkpoint` that names none.
  Recompute policy = Recompute::full;
  /// Set inside a selective `checkpoint`.
  KeptResults* kept = nullptr;
};

inline Modes& modes() {
  thread_local Modes current;
  return current;
}

}  // namespace detail

/// Whether ops on this thread record a graph for backward. It is false inside a `NoGrad`.
inline bool is_grad_enabled() { return detail::modes().grad; }

/// While this guard lives, ops on its thread record nothing for backward.
class [[nodiscard]] NoGrad {
  detail::Scoped<bool> scope_{detail::modes().grad, false};
};

/// While this guard lives, ops on its thread record for backward, even inside a `NoGrad`.
class [[nodiscard]] EnableGrad {
  detail::Scoped<bool> scope_{detail::modes().grad, true};
};

/// While this guard lives, the first op to produce NaN or infinity, in forward or in backward,
/// throws an error with its name.
class [[nodiscard]] DetectAnomaly {
  detail::Scoped<bool> scope_{detail::modes().anomaly, true};
};

/// While this guard lives, matrix products, convolutions and attention take their operands in a
/// 16-bit dtype, and sum in float32. Ops that need the range (norms, softmax, losses, sums, exp,
/// log and pow) return float32.
class [[nodiscard]] Autocast {
 public:
  /// `dtype` is bfloat16 or float16, or float32 to turn autocast off.
  explicit Autocast(DType dtype);

 private:
  detail::Scoped<std::optional<DType>> scope_;
};

/// While this guard lives, ops give each tensor that they save for backward to a `PackHook`, and
/// keep only the function that the hook returns.
class [[nodiscard]] SavedTensorHooks {
 public:
  explicit SavedTensorHooks(PackHook pack) : pack_(std::move(pack)) {}

 private:
  PackHook pack_;
  detail::Scoped<const PackHook*> scope_{detail::modes().pack, &pack_};
};

}  // namespace shardgrad
