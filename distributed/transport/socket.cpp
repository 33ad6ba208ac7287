#include "shardgrad/distributed/transport/socket.h"

#include <netdb.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstring>
#include <thread>

#include "shardgrad/core/check.h"

namespace shardgrad::detail {
namespace {

constexpr int socket_flags = SOCK_NONBLOCK | SOCK_CLOEXEC;

struct Address {
  sockaddr_storage bytes{};
  socklen_t size = sizeof bytes;

  sockaddr* get() { return reinterpret_cast<sockaddr*>(&bytes); }
  Endpoint endpoint() {
    std::array<char, NI_MAXHOST> host{};
    std::array<char, NI_MAXSERV> port{};
    getnameinfo(get(), size, host.data(), host.size(), port.data(), port.size(),
                NI_NUMERICHOST | NI_NUMERICSERV);
    // That is how a socket that listens on everything shows an IPv4 address.
    constexpr std::string_view mapped = "::ffff:";
    const bool ipv4 = std::string_view(host.data()).starts_with(mapped);
    return {host.data() + (ipv4 ? mapped.size() : 0), std::atoi(port.data())};
  }
};

struct Resolved {
  std::vector<Address> addresses;
  std::string failure;  // if there are none
};

Resolved resolve(const Endpoint& where, int flags = 0) {
  const addrinfo hints{.ai_flags = flags, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const int status =
      getaddrinfo(where.host.c_str(), std::to_string(where.port).c_str(), &hints, &found);
  if (status != 0) return {{}, fmt::format("cannot resolve the name: {}", gai_strerror(status))};
  Resolved resolved;
  for (const addrinfo* entry = found; entry != nullptr; entry = entry->ai_next) {
    Address& address = resolved.addresses.emplace_back();
    address.size = entry->ai_addrlen;
    std::memcpy(&address.bytes, entry->ai_addr, address.size);
  }
  freeaddrinfo(found);
  return resolved;
}

Resolved addresses_to_listen_on(const Endpoint& where) {
  Resolved own = resolve(where);
  const auto loops_back = [](Address address) { return is_loopback(address.endpoint().host); };
  if (!is_machine_name(where.host) ||
      (!own.addresses.empty() && std::ranges::none_of(own.addresses, loops_back)))
    return own;
  // The first takes IPv4 too, and the second is for machines without IPv6.
  return {{resolve({"::", where.port}).addresses.at(0),
           resolve({"0.0.0.0", where.port}).addresses.at(0)}};
}

Endpoint endpoint_of(int descriptor, decltype(getsockname) query) {
  Address address;
  query(descriptor, address.get(), &address.size);
  return address.endpoint();
}

/// Returns `descriptor`, but throws if the process is out of files. Trying again would not help,
/// and would hide the cause until the timeout.
int unless_out_of_files(int descriptor) {
  if (descriptor < 0 && (errno == EMFILE || errno == ENFILE))
    fail("rendezvous: cannot open a socket: {}; see ulimit -n", std::strerror(errno));
  return descriptor;
}

int open_socket(const Address& address) {
  return unless_out_of_files(socket(address.bytes.ss_family, SOCK_STREAM | socket_flags, 0));
}

bool would_block() { return errno == EAGAIN || errno == EINTR; }

}  // namespace

int milliseconds_until(Clock::time_point deadline) {
  return static_cast<int>(std::clamp<std::int64_t>(
      std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()).count(), 0, 1000));
}

bool is_loopback(const std::string& host) { return host.starts_with("127.") || host == "::1"; }

bool is_machine_name(const std::string& host) {
  return !host.starts_with("localhost") && resolve({host}, AI_NUMERICHOST).addresses.empty();
}

Socket Socket::listen(const Endpoint& where) {
  auto [addresses, failure] = addresses_to_listen_on(where);
  for (Address& address : addresses) {
    Socket candidate(open_socket(address));
    const int yes = 1;  // a restarted job takes the same port
    const int no = 0;
    setsockopt(candidate.descriptor_, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes);
    setsockopt(candidate.descriptor_, IPPROTO_IPV6, IPV6_V6ONLY, &no, sizeof no);
    if (bind(candidate.descriptor_, address.get(), address.size) == 0 &&
        ::listen(candidate.descriptor_, SOMAXCONN) == 0)
      return candidate;
    const int error = errno;
    failure = std::strerror(error);
    if (error == EADDRINUSE) break;
  }
  fail("rendezvous: rank 0 cannot listen on {}:{}: {}; MASTER_ADDR and MASTER_PORT choose where",
       where.host, where.port, failure);
}

Socket Socket::connect(const Endpoint& where, Clock::time_point deadline) {
  using namespace std::chrono_literals;
  const Clock::time_point started = Clock::now();
  for (bool told = false;;) {
    auto [addresses, failure] = resolve(where);
    for (Address& address : addresses) {
      Socket candidate(open_socket(address));
      int error = ::connect(candidate.descriptor_, address.get(), address.size) == 0 ? 0 : errno;
      if (error == EINPROGRESS) {
        error = ETIMEDOUT;
        socklen_t size = sizeof error;
        if (candidate.wait_for(POLLOUT, std::min(deadline, Clock::now() + 5s)))
          getsockopt(candidate.descriptor_, SOL_SOCKET, SO_ERROR, &error, &size);
      }
      // A socket that was given the very port that it is calling connects to itself.
      if (error == 0 && candidate.local() != endpoint_of(candidate.descriptor_, getpeername))
        return candidate;
      failure = std::strerror(error != 0 ? error : ECONNREFUSED);
    }
    check(Clock::now() < deadline,
          "rendezvous: rank 0 did not answer at {}:{} within the timeout: {}", where.host,
          where.port, failure);
    const Clock::duration waited = Clock::now() - started;
    if (waited > silent_wait && !std::exchange(told, true))
      fmt::print(stderr, "still waiting for rank 0 at {}:{}: {}\n", where.host, where.port,
                 failure);
    // The pauses grow, so that a large job does not flood the name server.
    std::this_thread::sleep_for(std::clamp<Clock::duration>(waited / 8, 10ms, 500ms));
  }
}

Socket::~Socket() {
  if (descriptor_ >= 0) close(descriptor_);
}

Endpoint Socket::local() const { return endpoint_of(descriptor_, getsockname); }

std::optional<Socket> Socket::accept() const {
  const int accepted = unless_out_of_files(accept4(descriptor_, nullptr, nullptr, socket_flags));
  return accepted < 0 ? std::nullopt : std::optional(Socket(accepted));
}

bool Socket::wait_for(short event, Clock::time_point deadline) const {
  pollfd wanted{descriptor_, event};
  while (poll(&wanted, 1, milliseconds_until(deadline)) <= 0) {
    if (Clock::now() >= deadline) return false;
  }
  return true;
}

bool Socket::send(std::string_view bytes, Clock::time_point deadline) const {
  while (!bytes.empty() && wait_for(POLLOUT, deadline)) {
    const ssize_t count = ::send(descriptor_, bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (count < 0 && !would_block()) return false;
    bytes.remove_prefix(std::max<ssize_t>(count, 0));
  }
  return bytes.empty();
}

bool Socket::receive(std::string& bytes, std::size_t most, Clock::time_point deadline) const {
  std::array<char, 16384> buffer;
  while (wait_for(POLLIN, deadline)) {
    const ssize_t count = recv(descriptor_, buffer.data(), std::min(most, buffer.size()), 0);
    if (count > 0) bytes.append(buffer.data(), count);
    if (count >= 0 || !would_block()) return count > 0;
  }
  return false;
}

}  // namespace shardgrad::detail
