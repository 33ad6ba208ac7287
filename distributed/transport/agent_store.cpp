#include "shardgrad/distributed/transport/agent_store.h"

#include <cstring>
#include <sstream>

#include "shardgrad/core/check.h"

namespace shardgrad::detail {
namespace {

enum class Query : std::uint8_t { validate = 0, set = 1, get = 3, wait = 6 };
constexpr std::uint32_t validation_number = 0x3C85F7CE;
constexpr std::uint64_t longest_value = 2048;

std::string raw(const auto& value) { return {reinterpret_cast<const char*>(&value), sizeof value}; }
std::string counted(const std::string& text) { return raw(std::uint64_t{text.size()}) + text; }

}  // namespace

AgentStore::AgentStore(const Endpoint& where, Clock::time_point deadline)
    : socket_(Socket::connect(where, deadline)), deadline_(deadline) {
  send(raw(Query::validate) + raw(validation_number));
}

void AgentStore::publish(const std::string& key, const Endpoint& value) const {
  send(raw(Query::set) + counted(key) + counted(fmt::format("{} {}", value.host, value.port)));
  look_up(key);  // the only acknowledgement that there is
}

Endpoint AgentStore::look_up(const std::string& key) const {
  send(raw(Query::wait) + raw(std::uint64_t{1}) + counted(key));
  receive(1);
  send(raw(Query::get) + counted(key));
  std::uint64_t length = 0;
  std::memcpy(&length, receive(sizeof length).data(), sizeof length);
  check(length <= longest_value, "rendezvous: torchrun's store answered with {} bytes", length);
  Endpoint value;
  std::istringstream(receive(length)) >> value.host >> value.port;
  return value;
}

void AgentStore::send(const std::string& bytes) const {
  check(socket_.send(bytes, deadline_), "rendezvous: torchrun's store hung up");
}

std::string AgentStore::receive(std::size_t count) const {
  std::string bytes;
  while (bytes.size() < count) {
    check(socket_.receive(bytes, count - bytes.size(), deadline_),
          "rendezvous: rank 0's address did not come from torchrun's store within the timeout");
  }
  return bytes;
}

}  // namespace shardgrad::detail
