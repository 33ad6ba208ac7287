#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "shardgrad/autograd/serialize.h"
#include "shardgrad/autograd/tensor.h"

namespace shardgrad::detail {
class Offload;
}
namespace shardgrad::nn {
class Module;
}

/// Optimizers, learning-rate schedules, gradient clipping and loss scaling.
namespace shardgrad::optim {

/// The base class of optimizers. A subclass's `step` computes on `parameter.local()` and
/// `parameter.grad()`, so an elementwise rule works unchanged on sharded parameters. This class
/// keeps the state, and divides it like the parameters for saving and loading. A parameter without
/// a gradient is skipped, and gets no state.
class Optimizer {
 public:
  /// Parameters that are updated with the same settings.
  struct ParamGroup {
    /// Leaf tensors, none of which is in another group.
    std::vector<Tensor> params;
    /// The settings by PyTorch's names, such as "lr". They may be changed between steps.
    std::map<std::string, double> settings;
  };

  Optimizer(const Optimizer&) = delete;
  Optimizer& operator=(const Optimizer&) = delete;
  virtual ~Optimizer() = default;

  /// Updates the parameters in place from their gradients, and leaves the gradients as they are.
  virtual void step() = 0;
  /// Drops the gradients, which is cheaper than zeroing them.
  void zero_grad() const;

  /// Saves GPU memory: from now on the state of parameters that are on a card lives on the host,
  /// and the update runs there. Given their `model`, the optimizer does not download gradients that
  /// `no_sync` is still accumulating.
  void offload(const nn::Module* model = nullptr);

  /// The number of parameter groups, including the constructor's.
  std::size_t group_count() const { return groups_.size(); }
  /// One group, in the order of adding; 0 is the constructor's. Throws if there is no such group.
  ParamGroup& param_group(std::size_t index = 0);
  /// The parameters of all groups, in order. A state dict names them by their index in this list.
  std::vector<Tensor> parameters() const;

  /// Settings and state, whole, so that they load under any layout. Sharded state is gathered, so
  /// every rank must call this.
  StateDict state_dict() const { return full_state_dict(sharded_state_dict()); }
  /// Like `state_dict`, but nothing is gathered: the state stays divided as its parameters are.
  StateDict sharded_state_dict() const;
  /// Restores the settings and state from `state_dict`. It changes nothing if it throws.
  void load_state_dict(const StateDict& state);

 protected:
  /// What is kept for one parameter between steps.
  struct State {
    /// The parameter's updates so far. The subclass counts them.
    std::int64_t step = 0;
    /// One tensor for each slot name, in the order of the names.
    std::vector<Tensor> slots;
    /// How many of the counted steps a GPU skipped for `GradScaler`, as an int64 scalar on the
    /// card. It is undefined until a step leaves that decision to the GPU.
    Tensor skipped;
  };

  /// `slots` name the tensors kept per parameter.
  explicit Optimizer(std::vector<std::string> slots) : default_slots_(std::move(slots)) {}
  /// Adds a group. Throws for a negative setting, and for a parameter that is repeated or no leaf.
  void add_group(ParamGroup group);
  /// Adds a group whose parameters keep these `slots` instead of the constructor's.
  void add_group(ParamGroup group, std::vector<std::string> slots);
  /// Calls `step` unless the bool scalar `skip` is true; `GradScaler` uses it. This version reads
  /// `skip` on the host, and so waits for a GPU. Adam and SGD let the GPU decide instead.
  virtual void step_unless(const Tensor& skip);
  /// A parameter's state. At first its slots are zeros shaped like `parameter.local()`, in at least
  /// float32.
  State& state_of(const Tensor& parameter);
  /// The parameter's local values, contiguous, to be updated and then passed to `end_update`. A
  /// 16-bit parameter would round small updates away, so for it they are a float32 copy that is
  /// kept between steps.
  Tensor begin_update(const Tensor& parameter);
  /// Writes the updated values from `begin_update` back to the parameter, in its dtype.
  static void end_update(const Tensor& parameter, const Tensor& updated);

  /// Whether `offload` is allowed. A subclass may return true if it computes only on what
  /// `gradient_of`, `state_of` and `begin_update` return, which after `offload` are on the host.
  virtual bool can_offload() const { return false; }
  /// Whether `offload` has been called.
  bool is_offloaded() const { return offload_ != nullptr; }
  /// `parameter.grad()`, or its copy on the host.
  Tensor gradient_of(const Tensor& parameter);

 private:
  friend class GradScaler;
  const std::vector<std::string>& slot_names(const Tensor& parameter) const;
  bool is_on_host(const Tensor& parameter) const;
  /// Zeros shaped like this rank's part of the parameter, on the device that keeps its state.
  Tensor fresh_slot(const Tensor& parameter, DType dtype) const;
  State fresh_state(const Tensor& parameter) const;

  std::vector<std::string> default_slots_;
  std::vector<ParamGroup> groups_;
  std::map<std::size_t, std::vector<std::string>> other_slots_;  // by group
  std::map<const void*, State> states_;
  std::map<const void*, Tensor> masters_;
  std::shared_ptr<detail::Offload> offload_;
};

}  // namespace shardgrad::optim
