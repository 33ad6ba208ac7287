#include "shardgrad/core/error.h"

#include "shardgrad/core/check.h"
#include "shardgrad/core/rank.h"

namespace shardgrad {
namespace {

std::string with_rank(const std::string& message) {
  const detail::RankIdentity& self = detail::this_rank();
  return self.world_size > 1 ? fmt::format("{} (rank {})", message, self.rank) : message;
}

}  // namespace

Error::Error(const std::string& message) : std::runtime_error(with_rank(message)) {}

void detail::throw_error(fmt::string_view text, fmt::format_args values) {
  throw Error(fmt::vformat(text, values));
}

}  // namespace shardgrad
