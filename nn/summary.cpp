#include <cxxabi.h>

#include <cstdlib>
#include <ostream>
#include <typeinfo>

#include "shardgrad/core/check.h"
#include "shardgrad/nn/module.h"

namespace shardgrad::nn {
namespace {

/// The class's name, without namespaces or template arguments.
std::string class_name(const Module& module) {
  const char* mangled = typeid(module).name();
  const std::unique_ptr<char, void (*)(void*)> readable(
      abi::__cxa_demangle(mangled, nullptr, nullptr, nullptr), std::free);
  std::string name = readable ? readable.get() : mangled;
  name = name.substr(0, name.find('<'));
  return name.substr(name.rfind(':') + 1);
}

std::string tree(const Module& module, const std::string& indent) {
  std::string text = class_name(module) + '(' + module.extra_repr();
  for (const auto& [name, child] : module.named_children()) {
    text += fmt::format("\n{}  ({}): {}", indent, name, tree(*child, indent + "  "));
  }
  return text + (module.named_children().empty() ? ")" : '\n' + indent + ')');
}

}  // namespace

std::string to_string(const Module& module) {
  std::int64_t total = 0;
  std::int64_t trainable = 0;
  for (const Tensor& parameter : module.parameters()) {
    total += parameter.numel();
    trainable += parameter.requires_grad() ? parameter.numel() : 0;
  }
  return fmt::format("{}\n{} parameters, {} trainable", tree(module, ""), total, trainable);
}

std::ostream& operator<<(std::ostream& stream, const Module& module) {
  return stream << to_string(module);
}

}  // namespace shardgrad::nn
