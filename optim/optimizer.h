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

namespace shardgrad::optim {

/// A subclass's `step` computes on `parameter.local()` and `parameter.grad()`, so an elementwise
/// rule works unchanged on sharded parameters. This class keeps the state, and divides it like the
/// parameters for saving and loading. A parameter without a gradient is skipped, and gets no state.
class Optimizer {
 public:
  struct ParamGroup {
    std::vector<Tensor> params;
    /// By PyTorch's names, such as "lr" and "weight_decay". They may be changed between steps.
    std::map<std::string, double> settings;
  };

  Optimizer(const Optimizer&) = delete;
  Optimizer& operator=(const Optimizer&) = delete;
  virtual ~Optimizer() = default;

  virtual void step() = 0;
  /// Drops the gradients, which is cheaper than zeroing them.
  void zero_grad() const;

  /// From now on the state of parameters that are on a card lives on the host, and they are updated
  /// there. Given their `model`, it fetches no gradients that `no_sync` is still accumulating.
  void offload(const nn::Module* model = nullptr);

  std::size_t group_count() const { return groups_.size(); }
  ParamGroup& param_group(std::size_t index = 0);
  std::vector<Tensor> parameters() const;

  /// Settings and state, whole, so that they load under any layout. Sharded state is gathered, so
  /// every rank must call this.
  StateDict state_dict() const { return full_state_dict(sharded_state_dict()); }
  StateDict sharded_state_dict() const;
  /// Changes nothing if it throws.
  void load_state_dict(const StateDict& state);

 protected:
  struct State {
    std::int64_t step = 0;
    std::vector<Tensor> slots;
    /// How many of those steps a GPU skipped, as an int64 scalar; undefined if it had no chance to.
    Tensor skipped;
  };

  /// `slots` name the tensors kept per parameter.
  explicit Optimizer(std::vector<std::string> slots) : default_slots_(std::move(slots)) {}
  void add_group(ParamGroup group);
  /// For a group whose parameters keep other tensors than those.
  void add_group(ParamGroup group, std::vector<std::string> slots);
  /// For `GradScaler`: `step`, unless the bool scalar `skip` is set. This version reads it on the
  /// host; the library's optimizers leave it on the GPU.
  virtual void step_unless(const Tensor& skip);
  /// On first use the slots are zeros shaped like `parameter.local()`, in at least float32.
  State& state_of(const Tensor& parameter);
  /// The contiguous values to update in place of `parameter.local()`. A 16-bit parameter would
  /// round small updates away, so for one of those they are a float32 copy that is kept.
  Tensor begin_update(const Tensor& parameter);
  static void end_update(const Tensor& parameter, const Tensor& updated);

  /// A subclass may say so if it computes only on what `gradient_of`, `state_of` and `begin_update`
  /// return, which after `offload` are on the host.
  virtual bool can_offload() const { return false; }
  bool is_offloaded() const { return offload_ != nullptr; }
  /// `parameter.grad()`, or its copy on the host.
  Tensor gradient_of(const Tensor& parameter);

 private:
  friend class GradScaler;
  const std::vector<std::string>& slot_names(const Tensor& parameter) const;
  bool is_on_host(const Tensor& parameter) const;
  /// Zeros for this rank's part of the parameter, where its state belongs.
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
