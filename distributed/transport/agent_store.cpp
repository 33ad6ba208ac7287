#include "shardgrad/distributed/transport/agent_store.h"

#include <cstring>
#include <sstream>

#include "shardgrad/core/check.h"

namespace shardgrad::detail {
namespace {

enum class Query : std::uint8_t { validate = 0, set = 1, get = 3, add = 4, wait = 6 };
constexpr std::uint32_t validation_number = 0x3C85F7CE;
constexpr std::int64_t longest_value = 2048;

std::string raw(const auto& value) { return {reinterpret_cast<const char*>(&value), sizeof value}; }
std::string counted(const std::string& text) { return raw(std::uint64_t{text.size()}) + text; }

}  // namespace

AgentStore::AgentStore(const Endpoint& where, std::string prefix, Clock::time_point deadline)
    : socket_(Socket::connect(where, deadline)), prefix_(std::move(prefix)), deadline_(deadline) {
  send(raw(Query::validate) + raw(validation_number));
}

Endpoint AgentStore::ask() const {
  const std::string key = counted(prefix_ + std::to_string(add_tickets(1)));
  send(raw(Query::wait) + raw(std::uint64_t{1}) + key);
  receive(1);
  send(raw(Query::get) + key);
  const std::int64_t length = receive_number();
  check(length >= 0 && length <= longest_value,
        "rendezvous: torchrun's store answered with {} bytes", length);
  Endpoint address;
  std::istringstream(receive(length)) >> address.port >> address.host;
  return address;
}

void AgentStore::answer(const Endpoint& address) {
  const std::string value = counted(fmt::format("{} {}", address.port, address.host));
  for (const std::int64_t drawn = add_tickets(0); answered_ < drawn;)
    send(raw(Query::set) + counted(prefix_ + std::to_string(++answered_)) + value);
}

std::int64_t AgentStore::add_tickets(std::int64_t count) const {
  send(raw(Query::add) + counted(prefix_ + "tickets") + raw(count));
  return receive_number();
}

std::int64_t AgentStore::receive_number() const {
  std::int64_t number = 0;
  std::memcpy(&number, receive(sizeof number).data(), sizeof number);
  return number;
}

void AgentStore::send(const std::string& bytes) const {
  check(socket_.send(bytes, deadline_), "rendezvous: torchrun's store hung up");
}

std::string AgentStore::receive(std::size_t count) const {
  std::string bytes;
  while (bytes.size() < count) {
    check(socket_.receive(bytes, count - bytes.size(), deadline_), "rendezvous: {}",
          Clock::now() < deadline_
              ? "torchrun's store hung up"
              : "rank 0's address did not come from torchrun's store within the timeout");
  }
  return bytes;
}

}  // namespace shardgrad::detail
