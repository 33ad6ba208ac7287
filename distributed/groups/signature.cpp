#include "shardgrad/distributed/groups/signature.h"

#include <algorithm>
#include <vector>

#include "shardgrad/core/random.h"
#include "shardgrad/distributed/transport/transport.h"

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

const char* name_of(Collective kind) {
  constexpr std::array names{"all_reduce",     "ring all_reduce", "all_gather",
                             "reduce_scatter", "broadcast",       "send",
                             "barrier",        "leave",           "all_to_all"};
  return names.at(static_cast<std::size_t>(kind));
}

std::string describe(const Signature& signature) {
  using enum Collective;
  if (signature.kind == leave) return "left: its function returned";
  constexpr std::array ops{"sum", "avg", "min", "max"};
  std::string text = signature.kind == send ? "send and recv" : name_of(signature.kind);
  if (signature.kind == all_reduce || signature.kind == ring_all_reduce ||
      signature.kind == reduce_scatter)
    text += fmt::format(" ({})", ops.at(static_cast<std::size_t>(signature.op)));
  if (signature.kind == broadcast) text += fmt::format(" from rank {}", signature.source);
  if (signature.kind != Collective::barrier)
    text += fmt::format(" of {} {}", signature.count, signature.dtype);
  if (signature.device == DeviceType::cuda) text += " on a GPU";
  if (signature.label[0] != '\0') text += fmt::format(" for {}", signature.label.data());
  return fmt::format("collective {}, {}", signature.number, text);
}

std::string describe_ranks(const std::map<int, std::optional<Signature>>& by_rank) {
  std::string text;
  for (const auto& [first, doing] : by_rank) {
    std::vector<int> alike;
    for (const auto& [rank, other] : by_rank) {
      if (other == doing) alike.push_back(rank);
    }
    if (alike[0] == first)
      text +=
          fmt::format("\n  {}: {}", name_ranks(alike), doing ? describe(*doing) : "did not arrive");
  }
  return text;
}

}  // namespace shardgrad::detail
