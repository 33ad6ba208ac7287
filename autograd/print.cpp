#include <algorithm>
#include <cmath>
#include <ostream>

#include "shardgrad/autograd/split/tag.h"

namespace shardgrad {
namespace {

constexpr std::int64_t summary_threshold = 1000;  // larger tensors show only their edges
constexpr std::int64_t edge_items = 3;
constexpr std::size_t prefix_width = std::string_view("tensor(").size();

/// Lays out a tensor with a placeholder for each element shown, and collects those elements.
void lay_out(const Tensor& part, bool summarise, std::size_t indent, std::string& text,
             std::vector<Tensor>& shown) {
  if (part.dim() == 0) {
    text += '%';
    shown.push_back(part);
    return;
  }
  const std::string separator =
      part.dim() == 1 ? ", "
                      : ',' + std::string(part.dim() - 1, '\n') + std::string(indent + 1, ' ');
  text += '[';
  for (std::int64_t i = 0; i < part.size(0); ++i) {
    if (i > 0) text += separator;
    if (summarise && i == edge_items && part.size(0) > 2 * edge_items) {
      text += "..." + separator;
      i = part.size(0) - edge_items;
    }
    lay_out(part[i], summarise, indent + 1, text, shown);
  }
  text += ']';
}

std::vector<std::string> format_elements(const std::vector<Tensor>& elements, DType dtype) {
  const bool scientific =
      is_floating_point(dtype) && std::ranges::any_of(elements, [](const Tensor& element) {
        const double size = std::abs(element.item());
        return std::isfinite(size) && size != 0 && (size >= 1e8 || size < 1e-4);
      });
  std::vector<std::string> words;
  for (const Tensor& element : elements) {
    if (dtype == boolean) {
      words.emplace_back(element.item<bool>() ? "true" : "false");
    } else if (!is_floating_point(dtype)) {
      words.push_back(std::to_string(element.item<std::int64_t>()));
    } else {
      const double value = std::isnan(element.item()) ? NAN : element.item();  // never "-nan"
      words.push_back(scientific ? fmt::format("{:.4e}", value) : fmt::format("{:.4f}", value));
    }
  }
  return words;
}

std::string format_values(const Tensor& tensor) {
  const detail::TensorImpl& impl = detail::impl_of(tensor);
  if (impl.shard) return fmt::format("sharded, shape={}", tensor.shape());
  if (const detail::Tag* tag = detail::split::of(tensor))
    return fmt::format("{}, part of {} along dimension {}",
                       format_values(detail::split::untagged(tensor)),
                       detail::split::whole_shape(tensor), tag->dim);
  if (tensor.numel() == 0) return fmt::format("[], shape={}", tensor.shape());
  std::string layout;
  std::vector<Tensor> shown;
  lay_out(tensor.detach(), tensor.numel() > summary_threshold, prefix_width, layout, shown);
  const std::vector<std::string> words = format_elements(shown, tensor.dtype());
  const std::size_t width = std::ranges::max(words, {}, &std::string::size).size();
  std::string text;
  auto word = words.begin();
  for (const char letter : layout) {
    text += letter == '%' ? fmt::format("{:>{}}", *word++, width) : std::string(1, letter);
  }
  return text;
}

}  // namespace

std::string to_string(const Tensor& tensor) {
  if (!tensor.defined()) return "tensor(undefined)";
  std::string text = "tensor(" + format_values(tensor);
  if (tensor.dtype() != float32) text += fmt::format(", dtype={}", tensor.dtype());
  if (tensor.device() != cpu) text += fmt::format(", device={}", tensor.device());
  if (tensor.requires_grad()) {
    text += tensor.is_leaf() ? ", requires_grad=true"
                             : ", grad_fn=" + detail::impl_of(tensor).origin.node->name;
  }
  return text + ')';
}

std::ostream& operator<<(std::ostream& stream, const Tensor& tensor) {
  return stream << to_string(tensor);
}

}  // namespace shardgrad
