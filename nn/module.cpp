#include "shardgrad/nn/module.h"

#include <algorithm>
#include <mutex>
#include <set>

#include "shardgrad/autograd/placement.h"
#include "shardgrad/autograd/sharding.h"
#include "shardgrad/core/random.h"

namespace shardgrad::nn {
namespace {

using detail::check;

std::string joined(const std::string& prefix, const std::string& name) {
  return prefix.empty() ? name : prefix + '.' + name;
}

NamedTensors without_aliases(NamedTensors tensors) {
  std::set<const void*> seen;
  std::erase_if(tensors, [&](const auto& named) {
    return !seen.insert(sharding::identity(named.second)).second;
  });
  return tensors;
}

std::string listed(const char* title, const std::vector<std::string>& items) {
  std::string text;
  for (const std::string& item : items)
    text += (text.empty() ? fmt::format("\n  {}: ", title) : ", ") + item;
  return text;
}

}  // namespace

struct Module::HookSet {
  detail::HookList<void(const std::vector<Tensor>&)> before;
  detail::HookList<void(std::vector<Tensor>&)> after;
  std::optional<std::recursive_mutex> mutex;  // if replicas share the set

  std::unique_lock<std::recursive_mutex> lock() {
    return mutex ? std::unique_lock(*mutex) : std::unique_lock<std::recursive_mutex>();
  }
};

void Module::collect(Slots Module::* slots, const std::string& prefix, bool recurse,
                     NamedTensors& found) const {
  for (const auto& [name, tensor] : this->*slots) {
    if (tensor.defined()) found.emplace_back(joined(prefix, name), tensor);
  }
  if (!recurse) return;
  for (const auto& [name, child] : children_)
    child->collect(slots, joined(prefix, name), true, found);
}

NamedTensors Module::named_parameters(bool recurse) const {
  NamedTensors found;
  collect(&Module::parameters_, "", recurse, found);
  return without_aliases(std::move(found));
}

NamedTensors Module::named_buffers(bool recurse) const {
  NamedTensors found;
  collect(&Module::buffers_, "", recurse, found);
  return without_aliases(std::move(found));
}

NamedTensors Module::state_with_aliases() const {
  NamedTensors found;
  collect(&Module::parameters_, "", true, found);
  collect(&Module::buffers_, "", true, found);
  return found;
}

std::vector<Tensor> Module::parameters() const {
  std::vector<Tensor> tensors;
  for (auto& [name, tensor] : named_parameters()) tensors.push_back(std::move(tensor));
  return tensors;
}

void Module::apply(const std::function<void(Module&)>& visit) {
  for (const auto& [name, child] : children_) child->apply(visit);
  visit(*this);
}

StateDict Module::state_dict() const { return full_state_dict(sharded_state_dict()); }

StateDict Module::sharded_state_dict() const {
  StateDict state;
  for (const auto& [name, tensor] : state_with_aliases())
    state[name] = sharding::placed_like(tensor, tensor.local());
  return state;
}

IncompatibleKeys Module::load_state_dict(const StateDict& state, bool strict) {
  const NamedTensors own = state_with_aliases();
  std::set<std::string> known;
  std::set<const void*> supplied;
  std::vector<std::string> misshapen;
  for (const auto& [name, tensor] : own) {
    known.insert(name);
    const auto found = state.find(name);
    if (found == state.end() || !found->second.defined()) continue;
    supplied.insert(sharding::identity(tensor));
    if (found->second.full_shape() == tensor.full_shape()) continue;
    misshapen.push_back(fmt::format("{} is {} but should be {}", name, found->second.full_shape(),
                                    tensor.full_shape()));
  }

  IncompatibleKeys keys;
  for (const auto& [name, tensor] : own) {  // one name is enough for a tied tensor
    if (!supplied.contains(sharding::identity(tensor))) keys.missing_keys.push_back(name);
  }
  for (const auto& [name, tensor] : state) {
    if (!known.contains(name)) keys.unexpected_keys.push_back(name);
  }
  const std::string faults =
      (strict ? listed("missing", keys.missing_keys) + listed("unexpected", keys.unexpected_keys)
              : "") +
      listed("misshapen", misshapen);
  check(faults.empty(), "load_state_dict: the state does not fit the model:{}", faults);

  for (const auto& [name, tensor] : own) {
    const auto found = state.find(name);
    if (found != state.end() && found->second.defined()) sharding::assign(tensor, found->second);
  }
  return keys;
}

void Module::train(bool mode) {
  apply([mode](Module& module) { module.training_ = mode; });
}

void Module::to(DType dtype) {
  check(is_floating_point(dtype), "to: a module needs a floating-point dtype, got {}", dtype);
  for (const auto& [name, tensor] : state_with_aliases()) {
    if (is_floating_point(tensor.dtype())) sharding::convert(tensor, dtype, tensor.device());
  }
}

void Module::to(Device device) {
  for (const auto& [name, tensor] : state_with_aliases())
    sharding::convert(tensor, tensor.dtype(), device);
}

void Module::requires_grad_(bool value) const {
  for (const Tensor& parameter : parameters()) parameter.requires_grad_(value);
}

void Module::zero_grad() const {
  for (const Tensor& parameter : parameters()) parameter.set_grad({});
}

HookHandle Module::register_forward_pre_hook(std::function<void(const std::vector<Tensor>&)> hook) {
  return open_hook_set().before.add(std::move(hook));
}

HookHandle Module::register_forward_hook(std::function<void(std::vector<Tensor>&)> hook) {
  return open_hook_set().after.add(std::move(hook));
}

Module::HookSet& Module::open_hook_set() {
  if (hook_sets_.empty()) hook_sets_.push_back(std::make_shared<HookSet>());
  return *hook_sets_.back();
}

void Module::share_later_hooks_with(Module& replica) {
  if (!open_hook_set().mutex) hook_sets_.emplace_back(std::make_shared<HookSet>())->mutex.emplace();
  replica.hook_sets_.push_back(hook_sets_.back());
}

Tensor& Module::add_parameter(const std::string& name, const Shape& shape) {
  return add_parameter(name, detail::deferred_tensor(shape, float32, cpu, {}));
}

Tensor& Module::add_parameter(const std::string& name, const Tensor& value) {
  check_name(name);
  if (!value.defined()) return parameters_.emplace_back(name, value).second;
  sharding::count_as(value, MemoryKind::weights);
  return parameters_.emplace_back(name, (value.is_leaf() ? value : value.detach()).requires_grad_())
      .second;
}

Tensor& Module::add_buffer(const std::string& name, const Tensor& value) {
  check_name(name);
  return buffers_.emplace_back(name, value).second;
}

void Module::check_name(const std::string& name) const {
  check(!name.empty() && name.find('.') == std::string::npos,
        "module: a part's name cannot be empty or have a dot: '{}'", name);
  const auto has = [&](const auto& parts) {
    return std::ranges::any_of(parts, [&](const auto& part) { return part.first == name; });
  };
  check(!has(parameters_) && !has(buffers_) && !has(children_),
        "module: the name '{}' is used twice", name);
}

Module::Role Module::adopt(const std::string& name, const std::shared_ptr<Module>& child) {
  check_name(name);
  check(child != nullptr, "module: '{}' is null", name);
  return put_child(children_.size(), name, child);
}

Module::Role Module::put_child(std::size_t index, const std::string& name,
                               const std::shared_ptr<Module>& child) {
  child->apply(
      [&](const Module& part) { check(&part != this, "module: '{}' would contain itself", name); });
  if (index == children_.size()) children_.emplace_back(name, nullptr);
  children_[index].second = child;
  child->set_path(joined(path_, name));
  std::erase_if(child->positions_, [](const Role& old) { return old->parent.expired(); });
  return child->positions_.emplace_back(
      std::make_shared<ChildPosition>(ChildPosition{lifeline_, index}));
}

bool Module::ChildPosition::is_member(const void* handle) const {
  const std::shared_ptr<Module> owner = parent.lock();
  if (!owner) return false;
  const auto* address = static_cast<const std::byte*>(handle);
  return std::less_equal()(owner->object_bytes_.data(), address) &&
         std::less()(address, std::to_address(owner->object_bytes_.end()));
}

Module::Role Module::reassign(const void* address, const Module* old, Role own,
                              const std::shared_ptr<const Module>& child, const Role& next) {
  // A member may hold the child without having its role, for example if the member was passed to
  // `add_module` and the result was dropped. If no other handle has the role, that member takes it.
  // But assigning another child of the same parent to it only selects that child.
  for (std::size_t i = 0; old != nullptr && !own && i < old->positions_.size(); ++i) {
    const Role& role = old->positions_[i];
    if (role.use_count() > 1 || !role->is_member(address)) continue;
    const auto& children = role->parent.lock()->children_;
    const auto is_new_child = [&](const auto& named) { return named.second == child; };
    if (children[role->index].second.get() == old && std::ranges::none_of(children, is_new_child))
      own = role;
  }
  const std::shared_ptr<Module> parent = own ? own->parent.lock() : nullptr;
  // `member = add(...)`, and moving handles within a vector, leave the children as they are.
  if (!parent || (next && parent == next->parent.lock())) return next;
  if (!child) return own;
  return parent->put_child(own->index, parent->children_[own->index].first,
                           std::const_pointer_cast<Module>(child));
}

void Module::set_path(const std::string& path) {
  path_ = path;
  random_key_ = detail::key_of(path);
  for (const auto& [name, child] : children_) child->set_path(joined(path, name));
}

detail::Scoped<std::uint64_t> Module::enter() const {
  return {detail::Generator::current().module, random_key_};
}

void Module::run_pre_hooks(const std::vector<Tensor>& inputs) const {
  const TraceScope span("forward pre-hook", "hook");
  for (const auto& hooks : hook_sets_) {
    const auto lock = hooks->lock();
    hooks->before.for_each([&](const auto& hook) { hook(inputs); });
  }
}

std::vector<Tensor> Module::run_hooks(std::vector<Tensor> outputs) const {
  const TraceScope span("forward hook", "hook");
  const std::size_t count = outputs.size();
  for (const auto& hooks : hook_sets_) {
    const auto lock = hooks->lock();
    hooks->after.for_each([&](const auto& hook) { hook(outputs); });
  }
  check(outputs.size() == count, "forward hook: left {} outputs of {}", outputs.size(), count);
  return outputs;
}

}  // namespace shardgrad::nn
