#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "shardgrad/core/array.h"
#include "shardgrad/distributed/groups/process_group.h"

namespace shardgrad::detail {

enum class Collective : std::uint8_t {
  all_reduce,
  ring_all_reduce,
  all_gather,
  reduce_scatter,
  broadcast,
  send,
  barrier,
  leave,
  all_to_all
};

/// What a rank is about to do. Ranks compare these before they move any data.
struct Signature {
  Signature() = default;
  Signature(Collective kind, const Array& data, std::string_view label, dist::ReduceOp op = {},
            int source = 0);
  bool operator==(const Signature&) const = default;

  std::int64_t number = 0;      // counts the group's collectives, from 1
  std::int64_t count = 0;       // the elements of the tensor
  std::uint64_t label_key = 0;  // a hash of the whole label, since `label` may be cut short
  std::int32_t source = 0;
  Collective kind = Collective::barrier;
  dist::ReduceOp op = dist::ReduceOp::sum;
  DType dtype = float32;
  DeviceType device = DeviceType::cpu;
  std::array<char, 96> label{};
};

/// A line for each thing that some ranks are doing. A rank without a signature has not arrived.
std::string describe_ranks(const std::map<int, std::optional<Signature>>& by_rank);
const char* name_of(Collective kind);
std::string describe(const Signature& signature);

}  // namespace shardgrad::detail
