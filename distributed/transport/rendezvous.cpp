#include "shardgrad/distributed/transport/rendezvous.h"

#include <poll.h>
#include <sys/resource.h>

#include <cstdio>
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

// A rank first says who it is. Once all have, rank 0 tells them its own address, each sends a card
// for every rank, and each gets the cards for it. Rank 0's messages start with a reason for giving
// up, which is empty if all is well.
enum Hello : std::uint8_t { job_field, size_field, rank_field, hello_fields };

using MakeCards = std::function<Fields(const std::string&)>;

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

/// Null if the connection ends or the deadline passes first.
std::optional<Fields> receive_message(const Socket& socket, Clock::time_point deadline) {
  for (std::string received; socket.receive(received, largest_message, deadline);) {
    if (std::optional<Fields> message = decode_message(received)) return message;
  }
  return std::nullopt;
}

/// Rank 0 has two sockets for each rank. All ranks ask for as many, so that all fail alike.
void make_room_for_sockets(int ranks) {
  constexpr rlim_t usual_limit = 1024;
  constexpr rlim_t other_files = 16;
  const rlim_t sockets = 2 * static_cast<rlim_t>(ranks);
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  check(limit.rlim_max >= sockets + other_files,
        "rendezvous: {} ranks need {} open files, but the hard limit is {}; raise ulimit -Hn, or "
        "use MPI",
        ranks, sockets + other_files, limit.rlim_max);
  limit.rlim_cur = std::clamp(sockets + usual_limit, limit.rlim_cur, limit.rlim_max);
  setrlimit(RLIMIT_NOFILE, &limit);
}

class Host {
 public:
  explicit Host(const RendezvousSettings& settings) : settings_(settings) {}

  Fields run(const MakeCards& make_cards) {
    const std::string address = admit();
    if (!missing().empty())
      return give_up(fmt::format("{} did not join within the timeout{}", name_ranks(missing()),
                                 last_refusal_));
    const Clock::time_point deadline = settings_.deadline + 5s;
    for (const Caller& caller : callers_)
      caller.socket.send(encode_message({"", address}), deadline);

    std::vector<Fields> cards(settings_.world_size);
    cards[0] = make_cards(address);
    for (const Caller& caller : callers_) {
      cards[caller.rank] = receive_message(caller.socket, deadline).value_or(Fields());
      if (std::ssize(cards[caller.rank]) != settings_.world_size)
        return give_up(fmt::format("rank {} joined, but sent no address", caller.rank));
    }
    const auto answer_for = [&](int rank) {
      Fields answer{""};
      for (Fields& from : cards) answer.push_back(std::move(from[rank]));
      return answer;
    };
    for (const Caller& caller : callers_)
      caller.socket.send(encode_message(answer_for(caller.rank)), deadline);
    return answer_for(0);
  }

 private:
  struct Caller {
    Socket socket;
    std::string received;
    int rank = 0;  // 0 until it has joined
  };

  /// Listens until all have joined or the time is up, and no longer, so that a later rendezvous
  /// cannot meet this one. Returns this machine's address, as the other machines see it.
  std::string admit() {
    std::optional<AgentStore> agent;
    Endpoint where = settings_.master;
    bool at_store = false;  // true if the others reach this rank at the store's host
    if (!settings_.agent_key.empty()) {
      agent.emplace(settings_.master, settings_.agent_key, settings_.deadline + 5s);
      at_store = is_loopback(agent->own_host()) && !settings_.one_machine;
      where = {at_store ? settings_.master.host : agent->own_host()};
    }
    const Socket listener = Socket::listen(where);
    std::string address = listener.local().host;
    const Clock::time_point impatient = Clock::now() + silent_wait;
    for (bool told = false; !missing().empty() && Clock::now() < settings_.deadline;) {
      if (agent) agent->answer({at_store ? "" : address, listener.local().port});
      serve(listener,
            agent ? std::min(Clock::now() + 20ms, settings_.deadline) : settings_.deadline);
      if (Clock::now() > impatient && !missing().empty() && !std::exchange(told, true))
        fmt::print(stderr, "rank 0 is still waiting for {}\n", name_ranks(missing()));
    }
    callers_.remove_if([](const Caller& caller) { return caller.rank == 0; });
    for (const Caller& caller : callers_) {
      address = caller.socket.local().host;
      if (!is_loopback(address)) break;
    }
    return address;
  }

  Fields give_up(const std::string& reason) const {
    for (const Caller& caller : callers_)
      caller.socket.send(encode_message({reason}), Clock::now());
    return {reason};
  }

  std::vector<int> missing() const {
    std::vector<bool> joined(settings_.world_size);
    for (const Caller& caller : callers_) joined[caller.rank] = true;
    std::vector<int> ranks;
    for (int rank = 1; rank < settings_.world_size; ++rank) {
      if (!joined[rank]) ranks.push_back(rank);
    }
    return ranks;
  }

  void serve(const Socket& listener, Clock::time_point until) {
    std::vector<pollfd> watched{{listener.descriptor(), POLLIN}};
    for (const Caller& caller : callers_) watched.push_back({caller.socket.descriptor(), POLLIN});
    if (poll(watched.data(), watched.size(), milliseconds_until(until)) <= 0) return;
    auto events = watched.begin();
    callers_.remove_if([&](Caller& caller) { return (++events)->revents != 0 && !hear(caller); });

    if (watched[0].revents == 0) return;
    if (callers_.size() >= settings_.world_size + most_strangers)
      callers_.erase(std::ranges::find(callers_, 0, &Caller::rank));  // the longest silent
    if (std::optional<Socket> socket = listener.accept()) callers_.push_back({*std::move(socket)});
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
    caller.rank = std::stoi((*hello)[rank_field]);
    return true;
  }

  std::string objection(const Fields& hello) const {
    if (hello.size() != hello_fields || hello[job_field] != settings_.job)
      return "this is another job, with another run id or SHARDGRAD_TOKEN";
    if (hello[size_field] != std::to_string(settings_.world_size))
      return fmt::format("the world size is {}, not {:.10}", settings_.world_size,
                         hello[size_field]);
    for (const int rank : missing()) {
      if (hello[rank_field] == std::to_string(rank)) return {};
    }
    return fmt::format("rank {:.10} is a duplicate: it has already joined", hello[rank_field]);
  }

  const RendezvousSettings& settings_;
  std::list<Caller> callers_;
  std::string last_refusal_;
};

Fields call(const RendezvousSettings& settings, const MakeCards& make_cards) {
  Endpoint master = settings.master;
  if (!settings.agent_key.empty()) {
    const Endpoint told = AgentStore(master, settings.agent_key, settings.deadline).ask();
    master = {told.host.empty() ? master.host : told.host, told.port};
  }
  const Socket socket = Socket::connect(master, settings.deadline);
  const Clock::time_point deadline = settings.deadline + 2s;  // rank 0 knows better who is missing
  const auto ask = [&](const Fields& message) {
    socket.send(encode_message(message), deadline);
    const std::optional<Fields> answer = receive_message(socket, deadline);
    check(answer && !answer->empty(), "rendezvous: rank 0 at {}:{} {}", master.host, master.port,
          Clock::now() < deadline ? "hung up" : "gave no answer within the timeout");
    return *answer;
  };
  Fields welcome =
      ask({settings.job, std::to_string(settings.world_size), std::to_string(settings.rank)});
  if (!welcome[0].empty()) return welcome;
  // A rank that came through loopback is on rank 0's machine, and is reached at the same address.
  const std::string own = socket.local().host;
  return ask(make_cards(is_loopback(own) ? welcome.back() : own));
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
    check(field && fields.size() <= most_rendezvous_ranks, "rendezvous: a message is malformed");
    fields.emplace_back(*field);
  }
  return fields;
}

Fields rendezvous(const RendezvousSettings& settings,
                  const std::function<Fields(const std::string& host)>& cards) {
  check(settings.world_size <= most_rendezvous_ranks,
        "rendezvous: {} ranks are over the limit of {}; use MPI", settings.world_size,
        most_rendezvous_ranks);
  make_room_for_sockets(settings.world_size);
  const Fields answer = settings.rank == 0 ? Host(settings).run(cards) : call(settings, cards);
  check(answer[0].empty(), "rendezvous: {}", answer[0]);
  check(std::ssize(answer) == settings.world_size + 1, "rendezvous: the answer is malformed");
  return {answer.begin() + 1, answer.end()};
}

}  // namespace shardgrad::detail
