#include "shardgrad/autograd/dot.h"

#include <map>

#include "shardgrad/autograd/tensor_impl.h"

namespace shardgrad::autograd {
namespace {

using detail::Node;

std::string escaped(const std::string& text) {
  std::string safe;
  for (const char letter : text) {
    if (letter == '"' || letter == '\\') safe += '\\';
    if (letter == '&') {
      safe += "&amp;";
    } else {
      safe += static_cast<unsigned char>(letter) < ' ' ? ' ' : letter;
    }
  }
  return safe;
}

std::string label_of(const Node& node, const std::string& name) {
  std::string label = escaped(name);
  for (const detail::Port& port : node.outputs)
    label += fmt::format("\\n{} {}", port.dtype, port.shape);
  std::int64_t bytes = 0;
  for (const detail::Saved& saved : node.saved) bytes += saved.bytes();
  return bytes > 0 ? fmt::format("{}\\nsaves {} bytes", label, bytes) : label;
}

}  // namespace

std::string to_dot(const std::vector<Tensor>& outputs,
                   const std::vector<std::pair<std::string, Tensor>>& names) {
  std::map<const Node*, std::string> named;
  for (const auto& [name, tensor] : names) named[detail::impl_of(tensor).origin.node.get()] = name;

  std::vector<const Node*> nodes;
  std::map<const Node*, std::size_t> numbers;
  const auto number_of = [&](const Node* node) {
    if (numbers.try_emplace(node, nodes.size()).second) nodes.push_back(node);
    return numbers[node];
  };
  for (const Tensor& output : outputs) {
    detail::check(output.requires_grad(),
                  "to_dot: an output needs no gradient, so it has no graph");
    number_of(detail::impl_of(output).origin.node.get());
  }

  std::string dot = "digraph autograd {\n";
  for (std::size_t i = 0; i < nodes.size(); ++i) {
    const Node& node = *nodes[i];
    dot += fmt::format("  n{} [shape={}, label=\"{}\"];\n", i, node.leaf ? "ellipse" : "box",
                       label_of(node, named.contains(&node) ? named[&node] : node.name));
    for (const detail::Edge& input : node.inputs) {
      if (input.node) dot += fmt::format("  n{} -> n{};\n", number_of(input.node.get()), i);
    }
  }
  return dot + "}\n";
}

}  // namespace shardgrad::autograd
