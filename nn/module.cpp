#include "shardgrad/nn/module.h"

#include <algorithm>
#include <set>

#include "shardgrad/autograd/tensor_impl.h"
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
    return !seen.insert(&detail::impl_of(named.second)).second;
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
    state[name] = detail::placed_like(tensor, detail::local_value(tensor));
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
    supplied.insert(&detail::impl_of(tensor));
    if (found->second.shape() == tensor.full_shape()) continue;
    misshapen.push_back(
        fmt::format("{} is {} but should be {}", name, found->second.shape(), tensor.full_shape()));
  }

  IncompatibleKeys keys;
  for (const auto& [name, tensor] : own) {  // one name is enough for a tied tensor
    if (!supplied.contains(&detail::impl_of(tensor))) keys.missing_keys.push_back(name);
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
    if (found != state.end() && found->second.defined()) detail::assign(tensor, found->second);
  }
  return keys;
}

void Module::train(bool mode) {
  apply([mode](Module& module) { module.training_ = mode; });
}

void Module::to(DType dtype) {
  check(is_floating_point(dtype), "to: a module needs a floating-point dtype, got {}", dtype);
  for (const auto& [name, tensor] : state_with_aliases()) {
    if (is_floating_point(tensor.dtype())) detail::convert_in_place(tensor, dtype, tensor.device());
  }
}

void Module::to(Device device) {
  for (const auto& [name, tensor] : state_with_aliases())
    detail::convert_in_place(tensor, tensor.dtype(), device);
}

void Module::requires_grad_(bool value) const {
  for (const Tensor& parameter : parameters()) parameter.requires_grad_(value);
}

void Module::zero_grad() const {
  for (const Tensor& parameter : parameters()) parameter.set_grad({});
}

HookHandle Module::register_forward_pre_hook(std::function<void(const std::vector<Tensor>&)> hook) {
  return pre_hooks_.add(std::move(hook));
}

HookHandle Module::register_forward_hook(std::function<void(std::vector<Tensor>&)> hook) {
  return hooks_.add(std::move(hook));
}

Tensor& Module::add_parameter(const std::string& name, const Shape& shape) {
  return add_parameter(name, detail::deferred_tensor(shape, float32, cpu, {}));
}

Tensor& Module::add_parameter(const std::string& name, const Tensor& value) {
  check_name(name);
  if (!value.defined()) return parameters_.emplace_back(name, value).second;
  detail::impl_of(value).array.storage().classify(MemoryKind::weights);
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

void Module::adopt(const std::string& name, const std::shared_ptr<Module>& child) {
  check_name(name);
  check(child != nullptr, "module: '{}' is null", name);
  child->apply(
      [&](const Module& part) { check(&part != this, "module: '{}' would contain itself", name); });
  children_.emplace_back(name, child);
  child->set_path(joined(path_, name));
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
  pre_hooks_.for_each([&](const auto& hook) { hook(inputs); });
}

void Module::run_hooks(const std::vector<Tensor*>& outputs) const {
  const TraceScope span("forward hook", "hook");
  std::vector<Tensor> values;
  values.reserve(outputs.size());
  for (Tensor* output : outputs) values.push_back(std::move(*output));
  hooks_.for_each([&](const auto& hook) { hook(values); });
  check(values.size() == outputs.size(), "forward hook: left {} outputs of {}", values.size(),
        outputs.size());
  for (std::size_t i = 0; i < values.size(); ++i) *outputs[i] = std::move(values[i]);
}

}  // namespace shardgrad::nn
