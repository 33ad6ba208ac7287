#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>

#include "shardgrad/autograd/tensor.h"
#include "shardgrad/core/scoped.h"

// Each mode holds for the calling thread, from the construction of its guard to the destruction.
namespace shardgrad {

/// Takes a tensor that an op saves for backward, and returns the function that brings it back.
using PackHook = std::function<std::function<Tensor()>(const Tensor&)>;

/// What `checkpoint` computes again in backward.
enum class Recompute : std::uint8_t {
  full,
  /// All but matrix products, attention and convolutions, whose results it keeps.
  selective,
};

namespace detail {

class KeptResults;

struct RunningOp {
  std::string_view name;
  /// Whether it has called a collective on what a rank had before ranks' values were combined.
  bool combines_by_hand = false;
};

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

inline bool is_grad_enabled() { return detail::modes().grad; }

/// Ops record nothing for backward.
class [[nodiscard]] NoGrad {
  detail::Scoped<bool> scope_{detail::modes().grad, false};
};

/// Ops record for backward again, inside a `NoGrad`.
class [[nodiscard]] EnableGrad {
  detail::Scoped<bool> scope_{detail::modes().grad, true};
};

/// The first op to produce NaN or infinity, forward or backward, throws and names itself.
class [[nodiscard]] DetectAnomaly {
  detail::Scoped<bool> scope_{detail::modes().anomaly, true};
};

/// Matrix products and attention take their operands in `dtype`, and sum in float32. Ops that need
/// the range (norms, softmax, losses, sums, exp, log and pow) return float32. float32 turns it off.
class [[nodiscard]] Autocast {
 public:
  explicit Autocast(DType dtype);

 private:
  detail::Scoped<std::optional<DType>> scope_;
};

/// Every tensor that an op saves for backward goes through `pack`.
class [[nodiscard]] SavedTensorHooks {
 public:
  explicit SavedTensorHooks(PackHook pack) : pack_(std::move(pack)) {}

 private:
  PackHook pack_;
  detail::Scoped<const PackHook*> scope_{detail::modes().pack, &pack_};
};

}  // namespace shardgrad
