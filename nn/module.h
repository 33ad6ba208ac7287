#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <iosfwd>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "shardgrad/autograd/serialize.h"
#include "shardgrad/autograd/tensor.h"
#include "shardgrad/core/scoped.h"
#include "shardgrad/core/trace.h"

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

  /// Where this module stands in its model, as in "blocks.0.attention". Empty for the root.
  const std::string& path() const { return path_; }
  /// The settings to show when the module is printed.
  virtual std::string extra_repr() const { return {}; }

 protected:
  template <class T, class... Arguments>
  Handle<T> add(const std::string& name, Arguments&&... arguments) {
    return add_module(name, Handle<T>(std::make_shared<T>(std::forward<Arguments>(arguments)...)));
  }
  template <class T>
  Handle<T> add_module(const std::string& name, Handle<T> child) {
    adopt(name, child.shared());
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

  void adopt(const std::string& name, const std::shared_ptr<Module>& child);
  void check_name(const std::string& name) const;
  void set_path(const std::string& path);
  void collect(Slots Module::* slots, const std::string& prefix, bool recurse,
               NamedTensors& found) const;
  NamedTensors state_with_aliases() const;
  /// Makes this module's path the key of random numbers, until the result is destroyed.
  detail::Scoped<std::uint64_t> enter() const;
  void run_pre_hooks(const std::vector<Tensor>& inputs) const;
  void run_hooks(const std::vector<Tensor*>& outputs) const;

  Slots parameters_;
  Slots buffers_;
  std::vector<std::pair<std::string, std::shared_ptr<Module>>> children_;
  detail::HookList<void(const std::vector<Tensor>&)> pre_hooks_;
  detail::HookList<void(std::vector<Tensor>&)> hooks_;
  std::string path_;
  std::uint64_t random_key_ = 0;
  bool training_ = true;
};

/// Shares ownership of a module. `handle(x)` runs its hooks around its `forward`.
template <class T>
class Handle {
 public:
  Handle(std::shared_ptr<T> module) : module_(std::move(module)) {}
  Handle(std::unique_ptr<T> module) : module_(std::move(module)) {}

  T* operator->() const { return module_.get(); }
  T& operator*() const { return *module_; }
  const std::shared_ptr<T>& shared() const { return module_; }
  std::vector<Tensor> parameters() const { return module_->Module::parameters(); }

  template <class... Arguments>
  auto operator()(Arguments&&... arguments) const {
    const Module& module = *module_;
    const TraceScope span(module.path_.empty() ? std::string_view("model") : module.path_,
                          "module");
    const auto scope = module.enter();
    if (!module.pre_hooks_.empty()) {
      std::vector<Tensor> inputs;
      (detail::for_each_tensor(arguments, [&](const Tensor& input) { inputs.push_back(input); }),
       ...);
      module.run_pre_hooks(inputs);
    }
    const auto forward = [&] { return module_->forward(std::forward<Arguments>(arguments)...); };
    if constexpr (std::is_void_v<decltype(forward())>) {
      forward();
      module.run_hooks({});
    } else {
      auto result = forward();
      if (!module.hooks_.empty()) {
        std::vector<Tensor*> outputs;
        detail::for_each_tensor(result, [&](Tensor& output) { outputs.push_back(&output); });
        module.run_hooks(outputs);
      }
      return result;
    }
  }

 private:
  std::shared_ptr<T> module_;
};

template <class T, class... Arguments>
Handle<T> make(Arguments&&... arguments) {
  return Handle<T>(std::make_shared<T>(std::forward<Arguments>(arguments)...));
}

/// The tree of modules with their settings, and the number of parameters.
std::string to_string(const Module& module);
std::ostream& operator<<(std::ostream& stream, const Module& module);

}  // namespace shardgrad::nn
