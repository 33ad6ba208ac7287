#pragma once

#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "shardgrad/autograd/tensor_impl.h"
#include "shardgrad/core/cuda/downloads.h"
#include "shardgrad/nn/calling.h"

namespace shardgrad::detail {

/// The host's copies of the values and gradients of an optimizer's parameters that are on a card.
///
/// A gradient's download starts as soon as backward has finished it. Clipping and loss scaling
/// come later, so their factors are noted, and applied to the copy too. Any other write to a
/// gradient or a value shows in its version, and then it is simply fetched again.
class Offload : public std::enable_shared_from_this<Offload> {
 public:
  /// `calls` tell a backward that only accumulates from the last backward of a step. They may be
  /// null.
  explicit Offload(std::shared_ptr<const nn::CallSettings> calls) : calls_(std::move(calls)) {}
  Offload(const Offload&) = delete;
  Offload& operator=(const Offload&) = delete;
  ~Offload();

  /// Null unless an optimizer has offloaded the parameter.
  static std::shared_ptr<Offload> of(const Tensor& parameter);
  void add(const std::vector<Tensor>& parameters);
  bool has(const Tensor& parameter) const;

  /// Called during backward, when this pass has finished the parameter's gradient.
  void start_download(const Tensor& parameter);
  /// Called just before the gradient on the card is multiplied by `factor`.
  void note_scaling(const Tensor& parameter, const Tensor& factor);

  Tensor gradient(const Tensor& parameter);
  Tensor value(const Tensor& parameter);
  /// Gives the parameter and its copy new values.
  void store(const Tensor& parameter, const Tensor& updated);

 private:
  /// The storage on the card that a copy was taken from, and its version at that time.
  struct Stamp {
    std::weak_ptr<Storage> storage;
    std::uint64_t version = 0;

    bool fits(const Array& array, std::uint64_t its_version) const;
  };
  struct Copies {
    Tensor parameter;
    HookHandle hook;
    Tensor value;
    Stamp value_stamp;
    std::shared_ptr<Downloads> downloads;  // null if the gradient has no pinned memory
    Array grad;
    Stamp grad_stamp;
    std::function<void()> wait;
    std::vector<Tensor> factors;    // that `grad` still lacks
    std::weak_ptr<void> under_way;  // until the end of the backward pass
  };

  Copies& copies_of(const Tensor& parameter);
  static bool has_current_gradient(const Copies& copies);
  /// The version of the parameter's storage, not counting the writes of `store`. The parameters of
  /// an FSDP unit share one storage, so storing one would make the others' copies look stale.
  std::uint64_t version_of_value(const Tensor& parameter);

  std::shared_ptr<const nn::CallSettings> calls_;
  std::map<const void*, Copies> copies_;
  std::map<const Storage*, std::uint64_t> own_writes_;
  Tensor latest_factor_;
  Tensor factor_on_host_;
};

}  // namespace shardgrad::detail
