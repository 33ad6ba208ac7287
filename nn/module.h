#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <iosfwd>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "shardgrad/autograd/modes.h"
#include "shardgrad/autograd/serialize.h"
#include "shardgrad/autograd/tensor.h"
#include "shardgrad/core/error.h"
#include "shardgrad/core/scoped.h"
#include "shardgrad/core/trace.h"
#include "shardgrad/nn/calling.h"

/// Layers and losses, and the `Module` class from which models are built.
namespace shardgrad::nn {

template <class T>
class Handle;

/// Tensors with their dotted names, such as "blocks.0.norm.weight".
using NamedTensors = std::vector<std::pair<std::string, Tensor>>;

/// The names that `Module::load_state_dict` could not match.
struct IncompatibleKeys {
  std::vector<std::string> missing_keys;     ///< in the model, but not in the state dict
  std::vector<std::string> unexpected_keys;  ///< in the state dict, but not in the model
};

/// A layer or a model. A subclass declares its parts as members and defines `forward`, with any
/// signature. Call it through a `Handle`, which runs the hooks.
class Module {
 public:
  Module() = default;
  Module(const Module&) = delete;
  Module& operator=(const Module&) = delete;
  virtual ~Module() = default;

  /// The parameters of this module and then of the modules below it, in the order of declaration. A
  /// tied tensor is listed once.
  std::vector<Tensor> parameters() const;
  /// `parameters()` with their names. Without `recurse`, only this module's own.
  NamedTensors named_parameters(bool recurse = true) const;
  /// The buffers with their names. Without `recurse`, only this module's own.
  NamedTensors named_buffers(bool recurse = true) const;
  /// The modules directly below this one, in the order in which they were added.
  const std::vector<std::pair<std::string, std::shared_ptr<Module>>>& named_children() const {
    return children_;
  }
  /// Calls `visit` on every module below this one, and then on this one.
  void apply(const std::function<void(Module&)>& visit);

  /// Parameters and buffers by name, each whole. Sharded ones are gathered, so every rank must call
  /// this. The others share the model's memory, and so change with it; `snapshot` makes a copy.
  StateDict state_dict() const;
  /// Like `state_dict`, but nothing is gathered. A tensor's `local()` is this rank's part, and its
  /// `full_tensor()` gathers that one tensor.
  StateDict sharded_state_dict() const;
  /// Copies values into the parameters and buffers of the same names. Wrong shapes always throw;
  /// with `strict`, missing and unexpected names do too. It changes nothing if it throws.
  IncompatibleKeys load_state_dict(const StateDict& state, bool strict = true);

  /// Whether the module is in training mode, as it is at first. Dropout and `BatchNorm` ask this.
  bool training() const { return training_; }
  /// Sets the mode of this module and of every module below it.
  void train(bool mode = true);
  /// The same as `train(false)`. It does not turn gradients off: `NoGrad` does.
  void eval() { train(false); }
  /// Converts the floating-point parameters and buffers, in place.
  void to(DType dtype);
  /// Moves all parameters and buffers, in place.
  void to(Device device);
  /// Sets whether every parameter gets a gradient. False freezes the module.
  void requires_grad_(bool value = true) const;
  /// Drops every parameter's gradient, which is then undefined.
  void zero_grad() const;

  /// Runs `hook` before each `forward` that is called through a handle. Hooks see the tensors among
  /// the arguments and in the result, inside containers and tuples too, and in structs that list
  /// them as `auto tensors() { return std::tie(a, b); }`.
  HookHandle register_forward_pre_hook(std::function<void(const std::vector<Tensor>& inputs)> hook);
  /// Runs `hook` after each `forward`. It may replace outputs, but not change their number.
  HookHandle register_forward_hook(std::function<void(std::vector<Tensor>& outputs)> hook);
  /// Hooks that are registered from now on also run for `replica`, one thread at a time.
  void share_later_hooks_with(Module& replica);
  /// The settings through which a parallel strategy changes how this module is called.
  const std::shared_ptr<CallSettings>& call_settings() const { return call_settings_; }

  /// Where this module stands in its model, as in "blocks.0.attention". Empty for the root.
  const std::string& path() const { return path_; }
  /// The settings to show when the module is printed.
  virtual std::string extra_repr() const { return {}; }

 protected:
  /// Constructs a child module under `name`. Keep the result in a member: assigning to that member
  /// replaces the child, while assigning to a copy of it changes only the copy.
  template <class T, class... Arguments>
  Handle<T> add(const std::string& name, Arguments&&... arguments) {
    return add_module(name, Handle<T>(std::make_shared<T>(std::forward<Arguments>(arguments)...)));
  }
  /// Like `add`, for a module that already exists. Several parents may share one child.
  template <class T>
  Handle<T> add_module(const std::string& name, Handle<T> child) {
    child.position_ = adopt(name, child.shared());
    return child;
  }

  /// Declares a float32 parameter, which is zeros unless an `nn::init` function is called on it. It
  /// takes no memory until it is used or the model is wrapped. Keep the reference in a member:
  /// assigning another parameter to it ties the two.
  Tensor& add_parameter(const std::string& name, const Shape& shape);
  /// A parameter with these values. An undefined tensor declares one that is absent.
  Tensor& add_parameter(const std::string& name, const Tensor& value);
  /// Declares a buffer: a tensor that is saved and moved with the module, but not trained.
  Tensor& add_buffer(const std::string& name, const Tensor& value);

 private:
  template <class T>
  friend class Handle;
  using Slots = std::deque<std::pair<std::string, Tensor>>;  // references to elements stay valid
  struct HookSet;
  /// A child's position in its parent.
  struct ChildPosition {
    std::weak_ptr<Module> parent;
    std::size_t index = 0;

    /// Whether the handle at this address lies within the parent object, as a data member does.
    bool is_member(const void* handle) const;
  };
  /// A role is the right to replace the child at one position. The child holds a role for each of
  /// its positions, and shares it with the handle that stands for that position.
  using Role = std::shared_ptr<const ChildPosition>;

  Role adopt(const std::string& name, const std::shared_ptr<Module>& child);
  Role put_child(std::size_t index, const std::string& name, const std::shared_ptr<Module>& child);
  /// Does the work of assigning to a handle. The target, at `address`, holds `old` and has the role
  /// `own`. The source holds `child` and has the role `next`. Returns the target's new role.
  static Role reassign(const void* address, const Module* old, Role own,
                       const std::shared_ptr<const Module>& child, const Role& next);
  HookSet& open_hook_set();
  void check_name(const std::string& name) const;
  void set_path(const std::string& path);
  void collect(Slots Module::* slots, const std::string& prefix, bool recurse,
               NamedTensors& found) const;
  NamedTensors state_with_aliases() const;
  /// Until the result is destroyed, random numbers are derived from this module's path.
  detail::Scoped<std::uint64_t> enter() const;
  void run_pre_hooks(const std::vector<Tensor>& inputs) const;
  std::vector<Tensor> run_hooks(std::vector<Tensor> outputs) const;

  Slots parameters_;
  Slots buffers_;
  std::vector<std::pair<std::string, std::shared_ptr<Module>>> children_;
  std::vector<Role> positions_;  // of this module in its parents
  std::shared_ptr<Module> lifeline_{this, [](Module* /*not owned*/) {}};  // for weak pointers
  mutable std::span<const std::byte> object_bytes_;  // the subclass's, once a handle has seen it
  std::vector<std::shared_ptr<HookSet>> hook_sets_;
  std::shared_ptr<CallSettings> call_settings_ = std::make_shared<CallSettings>();
  std::string path_;
  std::uint64_t random_key_ = 0;
  bool training_ = true;
};

/// Shares ownership of a module. `handle(x)` runs its hooks around its `forward`.
template <class T>
class Handle {
 public:
  Handle(std::shared_ptr<T> module) : module_(std::move(module)) {
    if (!module_) return;
    std::span<const std::byte>& known = module_->Module::object_bytes_;
    if (known.size() < sizeof(T))
      known = {reinterpret_cast<const std::byte*>(module_.get()), sizeof(T)};
  }
  Handle(std::unique_ptr<T> module) : Handle(std::shared_ptr<T>(std::move(module))) {}

  // The handle that `add` returns stands for the child's position in its parent, and assigning to
  // it replaces the child. A move passes that role on, unless the source is a member of the parent.
  // A copy never gets the role.
  Handle(const Handle& other) : module_(other.module_) {}
  Handle(Handle&& other) noexcept : module_(std::move(other.module_)) {
    if (other.position_ && !other.position_->is_member(&other))
      position_ = std::move(other.position_);
  }
  /// Points the handle at another module. If this is the member that keeps the result of
  /// `Module::add`, the parent's child is replaced too.
  Handle& operator=(Handle other) {
    position_ = Module::reassign(this, module_.get(), position_, other.module_, other.position_);
    module_ = std::move(other.module_);
    return *this;
  }
  ~Handle() = default;

  ///@{
  /// The module itself. Calling its `forward` directly skips the hooks.
  T* operator->() const { return module_.get(); }
  T& operator*() const { return *module_; }
  ///@}
  /// The pointer that owns the module.
  const std::shared_ptr<T>& shared() const { return module_; }
  /// The module's `Module::parameters`, as an optimizer takes them.
  std::vector<Tensor> parameters() const { return module_->Module::parameters(); }

  /// Calls the module: its pre-hooks, its `forward` with these arguments, and its forward hooks.
  template <class... Arguments>
  auto operator()(Arguments&&... arguments) const {
    return call<(detail::surely_copyable<std::decay_t<Arguments>>() && ...)>(
        std::forward<Arguments>(arguments)...);
  }

 protected:
  /// Does the work of `operator()`. DataParallel copies the arguments for each replica, so under
  /// that strategy it throws unless they are `copyable`.
  template <bool copyable, class... Arguments>
  auto call(Arguments&&... arguments) const {
    const CallSettings& settings = *module_->Module::call_settings_;
    std::optional<DType>& autocast = detail::modes().autocast;
    const detail::Scoped precision(autocast, settings.autocast ? settings.autocast : autocast);
    if (!settings.replicate) return call_one(*module_, std::forward<Arguments>(arguments)...);
    using Result = decltype(call_one(*module_, std::forward<Arguments>(arguments)...));
    if constexpr (requires {
                    requires copyable && !std::is_void_v<Result>;
                    {
                      module_->forward(std::declval<std::decay_t<const Arguments>>()...)
                    } -> std::convertible_to<Result>;
                  }) {
      return call_replicas<Result>(std::tuple<std::decay_t<const Arguments>...>(arguments...));
    } else {
      throw Error(
          "DataParallel: forward must take copies of its arguments, and return a result. A plain "
          "handle copies only plain data and tensors; call the wrapper itself for other classes");
    }
  }

 private:
  friend Module;

  template <class... Arguments>
  static auto call_one(T& target, Arguments&&... arguments) {
    const Module& module = target;
    const TraceScope span(module.path_.empty() ? std::string_view("model") : module.path_,
                          "module");
    const auto scope = module.enter();
    if (!module.hook_sets_.empty()) module.run_pre_hooks(detail::tensors_in(arguments...));
    const auto forward = [&] { return target.forward(std::forward<Arguments>(arguments)...); };
    if constexpr (std::is_void_v<decltype(forward())>) {
      forward();
      module.run_hooks({});
    } else {
      auto result = forward();
      if (!module.hook_sets_.empty())
        detail::replace_tensors_in(result, module.run_hooks(detail::tensors_in(result)));
      return result;
    }
  }

  template <class Result, class... Arguments>
  Result call_replicas(std::tuple<Arguments...> arguments) const {
    std::optional<Result> result;  // the model's own, which then takes the joined tensors
    const auto call_replica = [&](Module& replica, const std::vector<Tensor>& inputs) {
      std::tuple<Arguments...> copies = arguments;
      detail::replace_tensors_in(copies, inputs);
      T& target = dynamic_cast<T&>(replica);
      Result own = std::apply(
          [&](Arguments&... each) { return call_one(target, std::move(each)...); }, copies);
      return detail::tensors_in(&target == module_.get() ? result.emplace(std::move(own)) : own);
    };
    const std::vector<Tensor> joined =
        module_->Module::call_settings_->replicate(detail::tensors_in(arguments), call_replica);
    detail::replace_tensors_in(*result, joined);
    return *std::move(result);
  }

  std::shared_ptr<T> module_;
  Module::Role position_;
};

/// Constructs a `T` from the arguments, and returns the handle through which to call it.
template <class T, class... Arguments>
Handle<T> make(Arguments&&... arguments) {
  return Handle<T>(std::make_shared<T>(std::forward<Arguments>(arguments)...));
}

/// The tree of modules with their settings, and the number of parameters.
std::string to_string(const Module& module);
/// Prints what `to_string` returns.
std::ostream& operator<<(std::ostream& stream, const Module& module);

}  // namespace shardgrad::nn
