#include "shardgrad/distributed/comm/signature.h"

#include <algorithm>
#include <vector>

#include "shardgrad/core/random.h"

namespace shardgrad::detail {

static_assert(std::has_unique_object_representations_v<Signature>, "it travels as bytes");

Signature::Signature(Collective kind, const Array& data, std::string_view label, dist::ReduceOp op,
                     int source)
    : count(data.defined() ? data.numel() : 0),
      label_key(key_of(label)),
      source(source),
      kind(kind),
      op(op),
      dtype(data.dtype()),
      device(data.defined() ? data.device().type : DeviceType::cpu) {
  label.copy(this->label.data(), this->label.size() - 1);
}

std::string describe(const Signature& signature) {
  if (signature.kind == Collective::leave) return "left: its function returned";
  constexpr std::array kinds{"all_reduce", "all_gather", "reduce_scatter", "broadcast", "barrier"};
  constexpr std::array ops{"sum", "avg", "min", "max"};
  std::string text = kinds.at(static_cast<std::size_t>(signature.kind));
  if (signature.kind == Collective::all_reduce || signature.kind == Collective::reduce_scatter) {
    text += fmt::format(" ({})", ops.at(static_cast<std::size_t>(signature.op)));
  }
  if (signature.kind == Collective::broadcast)
    text += fmt::format(" from rank {}", signature.source);
  if (signature.kind != Collective::barrier)
    text += fmt::format(" of {} {}", signature.count, signature.dtype);
  if (signature.device == DeviceType::cuda) text += " on a GPU";
  if (signature.label[0] != '\0') text += fmt::format(" for {}", signature.label.data());
  return fmt::format("collective {}, {}", signature.number, text);
}

std::string name_ranks(std::span<const int> ranks) {
  std::string text;
  for (const int rank : ranks) text += (text.empty() ? "" : ", ") + std::to_string(rank);
  return (ranks.size() == 1 ? "rank " : "ranks ") + text;
}

std::string describe_ranks(std::span<const std::optional<Signature>> by_rank) {
  std::string text;
  for (auto first = by_rank.begin(); first != by_rank.end(); ++first) {
    if (std::find(by_rank.begin(), first, *first) != first) continue;
    std::vector<int> alike;
    for (int rank = 0; rank < std::ssize(by_rank); ++rank) {
      if (by_rank[rank] == *first) alike.push_back(rank);
    }
    text +=
        fmt::format("\n  {}: {}", name_ranks(alike), *first ? describe(**first) : "did not arrive");
  }
  return text;
}

}  // namespace shardgrad::detail
