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

namespace shardgrad::nn {

template <class T>
class Handle;

using NamedTensors = std::vector<std::pair<std::string, Tensor>>;

struct IncompatibleKeys {
  std::vector<std::string> missing_keys;
  std::vector<std::string> unexpected_keys;
};

/// A layer or a model. A subclass declares its parts as members and defines `forward`, with any
/// signature. Call it through a `Handle`, which runs the hooks.
class Module {
 public:
  Module() = default;
  Module(const Module&) = delete;
  Module& operator=(const Module&) = delete;
  virtual ~Module() = default;

  /// In the order of declaration, a module's own first. A tied tensor is listed once.
  std::vector<Tensor> parameters() const;
  NamedTensors named_parameters(bool recurse = true) const;
  NamedTensors named_buffers(bool recurse = true) const;
  const std::vector<std::pair<std::string, std::shared_ptr<Module>>>& named_children() const {
    return children_;
  }
  /// Calls `visit` on every module below this one, and then on this one.
  void apply(const std::function<void(Module&)>& visit);

  /// Parameters and buffers, whole. Sharded ones are gathered, so every rank must call this.
  /// The others share the model's memory, and so change with it; `snapshot` makes a copy.
  StateDict state_dict() const;
  /// The same without gathering. Each tensor has `local()`, and `full_tensor()` gathers it alone.
  StateDict sharded_state_dict() const;
  /// Changes nothing if it throws. Wrong shapes always throw; with `strict`, wrong names do too.
  IncompatibleKeys load_state_dict(const StateDict& state, bool strict = true);

  bool training() const { return training_; }
  void train(bool mode = true);
  void eval() { train(false); }
  /// Converts floating-point parameters and buffers.
  void to(DType dtype);
  void to(Device device);
  /// Freezes or thaws every parameter.
  void requires_grad_(bool value = true) const;
  void zero_grad() const;

  /// Hooks see the tensors among the arguments and in the result, inside containers and tuples
  /// too, and in structs that list them as `auto tensors() { return std::tie(a, b); }`.
  HookHandle register_forward_pre_hook(std::function<void(const std::vector<Tensor>& inputs)> hook);
  /// The hook may replace outputs.
  HookHandle register_forward_hook(std::function<void(std::vector<Tensor>& outputs)> hook);
  /// Hooks that are registered from now on also run for `replica`, one thread at a time.
  void share_later_hooks_with(Module& replica);
  /// For strategies.
  const std::shared_ptr<CallSettings>& call_settings() const { return call_settings_; }

  /// Where this module stands in its model, as in "blocks.0.attention". Empty for the root.
  const std::string& path() const { return path_; }
  /// The settings to show when the module is printed.
  virtual std::string extra_repr() const { return {}; }

 protected:
  /// Keep the result in a member: assigning to that replaces the child. Assigning to a copy of it
  /// only changes the copy.
  template <class T, class... Arguments>
  Handle<T> add(const std::string& name, Arguments&&... arguments) {
    return add_module(name, Handle<T>(std::make_shared<T>(std::forward<Arguments>(arguments)...)));
  }
  template <class T>
  Handle<T> add_module(const std::string& name, Handle<T> child) {
    child.position_ = adopt(name, child.shared());
    return child;
  }

  /// A float32 parameter of zeros, until an `nn::init` function says otherwise. It takes no memory
  /// until it is used or wrapped. Keep the reference: assigning to it ties weights.
  Tensor& add_parameter(const std::string& name, const Shape& shape);
  /// A parameter with these values. An undefined tensor declares one that is absent.
  Tensor& add_parameter(const std::string& name, const Tensor& value);
  /// State that is saved but not trained.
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

    /// Whether a handle lies within the parent object.
    bool is_member(const void* handle) const;
  };
  /// The child holds one for each of its positions, and so does the handle that stands for it.
  using Role = std::shared_ptr<const ChildPosition>;

  Role adopt(const std::string& name, const std::shared_ptr<Module>& child);
  Role put_child(std::size_t index, const std::string& name, const std::shared_ptr<Module>& child);
  /// The handle at `address` holds `old` and stands for the position `own`. It is being assigned
  /// one that holds `child` and stands for `next`. Returns the position that it stands for
  /// afterwards.
  static Role reassign(const void* address, const Module* old, Role own,
                       const std::shared_ptr<const Module>& child, const Role& next);
  HookSet& open_hook_set();
  void check_name(const std::string& name) const;
  void set_path(const std::string& path);
  void collect(Slots Module::* slots, const std::string& prefix, bool recurse,
               NamedTensors& found) const;
  NamedTensors state_with_aliases() const;
  /// Makes this module's path the key of random numbers, until the result is destroyed.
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
  // it replaces the child. Moving takes that role along until it reaches a member; copying does
  // not.
  Handle(const Handle& other) : module_(other.module_) {}
  Handle(Handle&& other) noexcept : module_(std::move(other.module_)) {
    if (other.position_ && !other.position_->is_member(&other))
      position_ = std::move(other.position_);
  }
  Handle& operator=(Handle other) {
    position_ = Module::reassign(this, module_.get(), position_, other.module_, other.position_);
    module_ = std::move(other.module_);
    return *this;
  }
  ~Handle() = default;

  T* operator->() const { return module_.get(); }
  T& operator*() const { return *module_; }
  const std::shared_ptr<T>& shared() const { return module_; }
  std::vector<Tensor> parameters() const { return module_->Module::parameters(); }

  template <class... Arguments>
  auto operator()(Arguments&&... arguments) const {
    return call<(detail::surely_copyable<std::decay_t<Arguments>>() && ...)>(
        std::forward<Arguments>(arguments)...);
  }

 protected:
  /// Only `copyable` arguments can be given to replicas.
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

template <class T, class... Arguments>
Handle<T> make(Arguments&&... arguments) {
  return Handle<T>(std::make_shared<T>(std::forward<Arguments>(arguments)...));
}

/// The tree of modules with their settings, and the number of parameters.
std::string to_string(const Module& module);
std::ostream& operator<<(std::ostream& stream, const Module& module);

}  // namespace shardgrad::nn
