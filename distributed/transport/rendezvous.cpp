#include "shardgrad/distributed/transport/rendezvous.h"

#include <poll.h>

#include <cstring>
#include <list>

#include "shardgrad/core/check.h"
#include "shardgrad/distributed/transport/agent_store.h"

namespace shardgrad::detail {
namespace {

using namespace std::chrono_literals;

constexpr std::string_view magic = "shardgr1";
constexpr std::size_t largest_message = 1 << 20;
constexpr std::size_t most_strangers = 64;

// A rank says: its job, its world size, its rank, and a card for each rank. The answer is a reason
// for refusing, which is empty if all is well, and the cards for that rank.
enum Hello : std::uint8_t { job_field, size_field, rank_field, first_card };

std::string with_length(std::string_view bytes) {
  const auto length = static_cast<std::uint32_t>(bytes.size());
  return std::string(reinterpret_cast<const char*>(&length), sizeof length).append(bytes);
}

/// Takes a length and that many bytes off the front, if they are all there.
std::optional<std::string_view> take_counted(std::string_view& bytes) {
  std::uint32_t length = 0;
  if (bytes.size() < sizeof length) return std::nullopt;
  std::memcpy(&length, bytes.data(), sizeof length);
  check(length <= largest_message, "rendezvous: a message claims {} bytes, over the limit of 1 MiB",
        length);
  if (bytes.size() - sizeof length < length) return std::nullopt;
  const std::string_view taken = bytes.substr(sizeof length, length);
  bytes.remove_prefix(sizeof length + length);
  return taken;
}

class Host {
 public:
  Host(const RendezvousSettings& settings, Socket listener)
      : settings_(settings), listener_(std::move(listener)) {}

  Fields run(const Fields& own_cards) {
    while (!missing().empty() && Clock::now() < settings_.deadline) serve();
    listener_.reset();  // before the answers, so that a later rendezvous cannot meet this one
    const std::string failure = missing().empty()
                                    ? ""
                                    : fmt::format("{} did not join within the timeout{}",
                                                  name_ranks(missing()), last_refusal_);

    std::vector<const std::string*> cards(settings_.world_size, own_cards.data());
    for (const Caller& caller : callers_) {
      if (caller.rank > 0) cards[caller.rank] = &caller.hello[first_card];
    }
    const auto answer_for = [&](int rank) {
      Fields answer{failure};
      for (const std::string* from : cards) answer.push_back(from[rank]);
      return answer;
    };
    for (const Caller& caller : callers_) {
      if (caller.rank > 0)
        caller.socket.send(encode_message(answer_for(caller.rank)), Clock::now() + 5s);
    }
    return answer_for(0);
  }

 private:
  struct Caller {
    Socket socket;
    std::string received;
    Fields hello;
    int rank = 0;  // until it has joined
  };

  std::vector<int> missing() const {
    std::vector<bool> joined(settings_.world_size);
    for (const Caller& caller : callers_) joined[caller.rank] = true;
    std::vector<int> ranks;
    for (int rank = 1; rank < settings_.world_size; ++rank) {
      if (!joined[rank]) ranks.push_back(rank);
    }
    return ranks;
  }

  void serve() {
    std::vector<pollfd> watched{{listener_->descriptor(), POLLIN}};
    for (const Caller& caller : callers_) watched.push_back({caller.socket.descriptor(), POLLIN});
    if (poll(watched.data(), watched.size(), milliseconds_until(settings_.deadline)) <= 0) return;
    auto events = watched.begin();
    callers_.remove_if([&](Caller& caller) { return (++events)->revents != 0 && !hear(caller); });

    if (watched[0].revents == 0) return;
    if (callers_.size() >= settings_.world_size + most_strangers)
      callers_.erase(std::ranges::find(callers_, 0, &Caller::rank));  // the longest silent
    if (std::optional<Socket> socket = listener_->accept())
      callers_.push_back({*std::move(socket)});
  }

  /// Returns whether to keep the connection. A rank that hangs up may call again.
  bool hear(Caller& caller) {
    if (caller.rank > 0 || !caller.socket.receive(caller.received, largest_message, Clock::now()))
      return false;
    std::optional<Fields> hello;
    try {
      hello = decode_message(caller.received);
    } catch (const Error&) {
      return false;
    }
    if (!hello) return true;
    if (const std::string reason = objection(*hello); !reason.empty()) {
      last_refusal_ = "; a caller was refused: " + reason;
      caller.socket.send(encode_message({"refused: " + reason}), Clock::now());
      return false;
    }
    caller.hello = *std::move(hello);
    caller.rank = std::stoi(caller.hello[rank_field]);
    return true;
  }

  std::string objection(const Fields& hello) const {
    if (hello.size() < first_card || hello[job_field] != settings_.job)
      return "this is another job, with another run id or SHARDGRAD_TOKEN";
    if (hello[size_field] != std::to_string(settings_.world_size) ||
        std::ssize(hello) != first_card + settings_.world_size)
      return fmt::format("the world size is {}, not {:.10}", settings_.world_size,
                         hello[size_field]);
    for (const int rank : missing()) {
      if (hello[rank_field] == std::to_string(rank)) return {};
    }
    return fmt::format("rank {:.10} is a duplicate: it has already joined", hello[rank_field]);
  }

  const RendezvousSettings& settings_;
  std::optional<Socket> listener_;
  std::list<Caller> callers_;
  std::string last_refusal_;
};

Fields host(const RendezvousSettings& settings,
            const std::function<Fields(const std::string&)>& cards) {
  std::optional<AgentStore> agent;
  if (!settings.agent_key.empty()) agent.emplace(settings.master, settings.deadline);
  Socket listener = Socket::listen(agent ? Endpoint{agent->own_host()} : settings.master);
  const Endpoint own = listener.local();
  if (agent) agent->publish(settings.agent_key, own);
  return Host(settings, std::move(listener)).run(cards(own.host));
}

Fields call(const RendezvousSettings& settings,
            const std::function<Fields(const std::string&)>& cards) {
  const Endpoint master =
      settings.agent_key.empty()
          ? settings.master
          : AgentStore(settings.master, settings.deadline).look_up(settings.agent_key);
  const Socket socket = Socket::connect(master, settings.deadline);
  Fields hello{settings.job, std::to_string(settings.world_size), std::to_string(settings.rank)};
  for (std::string& card : cards(socket.local().host)) hello.push_back(std::move(card));

  const Clock::time_point deadline = settings.deadline + 2s;  // rank 0 knows better who is missing
  socket.send(encode_message(hello), deadline);
  for (std::string received; socket.receive(received, largest_message, deadline);) {
    if (std::optional<Fields> answer = decode_message(received); answer && !answer->empty())
      return *answer;
  }
  fail("rendezvous: rank 0 at {}:{} {}", master.host, master.port,
       Clock::now() < deadline ? "hung up" : "gave no answer within the timeout");
}

}  // namespace

std::string encode_message(const Fields& fields) {
  std::string body;
  for (const std::string& field : fields) body += with_length(field);
  return std::string(magic) + with_length(body);
}

std::optional<Fields> decode_message(std::string_view bytes) {
  check(magic.starts_with(bytes.substr(0, magic.size())),
        "rendezvous: the other side is not a rank");
  bytes.remove_prefix(std::min(bytes.size(), magic.size()));
  std::optional<std::string_view> body = take_counted(bytes);
  if (!body) return std::nullopt;
  Fields fields;
  while (!body->empty()) {
    const std::optional<std::string_view> field = take_counted(*body);
    check(field && fields.size() < first_card + most_rendezvous_ranks,
          "rendezvous: a message is malformed");
    fields.emplace_back(*field);
  }
  return fields;
}

Fields rendezvous(const RendezvousSettings& settings,
                  const std::function<Fields(const std::string& host)>& cards) {
  check(settings.world_size <= most_rendezvous_ranks,
        "rendezvous: {} ranks are over the limit of {}; use MPI", settings.world_size,
        most_rendezvous_ranks);
  const Fields answer = (settings.rank == 0 ? host : call)(settings, cards);
  check(answer[0].empty(), "rendezvous: {}", answer[0]);
  check(std::ssize(answer) == settings.world_size + 1, "rendezvous: the answer is malformed");
  return {answer.begin() + 1, answer.end()};
}

}  // namespace shardgrad::detail
