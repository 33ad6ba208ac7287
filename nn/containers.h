#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "shardgrad/nn/module.h"

namespace shardgrad {
namespace detail {

/// A module whose children are numbered. They are FSDP's default units.
class Container : public nn::Module {
 public:
  /// The number of modules.
  std::int64_t size() const { return std::ssize(named_children()); }
  virtual bool has_forward() const = 0;

 protected:
  template <class T>
  nn::Handle<T> add_next(nn::Handle<T> child) {
    return add_module(std::to_string(size()), std::move(child));
  }
  /// Checks an index, which may count from the end.
  std::size_t position(std::int64_t index) const;
};

}  // namespace detail

namespace nn {

/// Modules of one type, for the owner's `forward` to loop over. `size()` counts them.
template <class T>
class ModuleList : public detail::Container {
 public:
  ModuleList() = default;
  /// `count` modules, each made from the same arguments.
  template <class... Arguments>
  explicit ModuleList(std::int64_t count, const Arguments&... arguments) {
    for (std::int64_t i = 0; i < count; ++i) append(make<T>(arguments...));
  }

  /// Adds a module at the end, with its index as its name, and returns it.
  Handle<T> append(Handle<T> module) { return items_.emplace_back(add_next(std::move(module))); }
  /// The module at `index`, which may count from the end. Assigning to the result replaces it.
  const Handle<T>& operator[](std::int64_t index) const { return items_[position(index)]; }
  Handle<T>& operator[](std::int64_t index) { return items_[position(index)]; }
  ///@{
  /// Iterators over the modules' handles, in order.
  auto begin() const { return items_.begin(); }
  auto end() const { return items_.end(); }
  ///@}
  /// False: a list cannot be called, so its owner calls the modules.
  bool has_forward() const final { return false; }

 private:
  std::vector<Handle<T>> items_;
};

/// Passes one tensor through its modules in order. `size()` counts them.
class Sequential : public detail::Container {
 public:
  template <class... Types>
  explicit Sequential(Handle<Types>... modules) {
    (append(std::move(modules)), ...);
  }

  /// Adds a last step, with its index as its name, and returns it.
  template <class T>
  Handle<T> append(Handle<T> module) {
    steps_.emplace_back(add_next(module));
    return module;
  }
  /// The module at `index`, which may count from the end.
  Module& operator[](std::int64_t index) const { return *named_children()[position(index)].second; }
  /// Gives each module the result of the one before. Without modules it returns `x`.
  Tensor forward(Tensor x) const;
  /// True: unlike a `ModuleList`, it can be called.
  bool has_forward() const final { return true; }

 private:
  std::vector<std::function<Tensor(const Tensor&)>> steps_;
};

}  // namespace nn
}  // namespace shardgrad
