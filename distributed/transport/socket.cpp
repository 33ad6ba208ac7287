#include "shardgrad/distributed/transport/socket.h"

#include <netdb.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <thread>

#include "shardgrad/core/check.h"

namespace shardgrad::detail {
namespace {

constexpr int socket_flags = SOCK_NONBLOCK | SOCK_CLOEXEC;

using Addresses = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;

Addresses resolve(const Endpoint& where) {
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const int status =
      getaddrinfo(where.host.c_str(), std::to_string(where.port).c_str(), &hints, &found);
  if (status != 0) fail("rendezvous: cannot resolve '{}': {}", where.host, gai_strerror(status));
  return {found, freeaddrinfo};
}

Endpoint endpoint_of(int descriptor, decltype(getsockname) query) {
  sockaddr_storage address{};
  socklen_t size = sizeof address;
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  if (query(descriptor, reinterpret_cast<sockaddr*>(&address), &size) == 0)
    getnameinfo(reinterpret_cast<sockaddr*>(&address), size, host.data(), host.size(), port.data(),
                port.size(), NI_NUMERICHOST | NI_NUMERICSERV);
  return {host.data(), std::atoi(port.data())};
}

bool would_block() { return errno == EAGAIN || errno == EINTR; }

}  // namespace

int milliseconds_until(Clock::time_point deadline) {
  return static_cast<int>(std::clamp<std::int64_t>(
      std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()).count(), 0, 1000));
}

Socket Socket::listen(const Endpoint& where) {
  const Addresses addresses = resolve(where);
  int error = 0;
  for (const addrinfo* address = addresses.get(); address != nullptr && error != EADDRINUSE;
       address = address->ai_next) {
    Socket candidate(socket(address->ai_family, SOCK_STREAM | socket_flags, 0));
    const int yes = 1;  // a restarted job takes the same port
    setsockopt(candidate.descriptor_, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes);
    if (bind(candidate.descriptor_, address->ai_addr, address->ai_addrlen) == 0 &&
        ::listen(candidate.descriptor_, SOMAXCONN) == 0)
      return candidate;
    error = errno;
  }
  fail("rendezvous: rank 0 cannot listen on {}:{}: {}", where.host, where.port,
       std::strerror(error));
}

Socket Socket::connect(const Endpoint& where, Clock::time_point deadline) {
  const Addresses addresses = resolve(where);
  int error = 0;
  do {
    for (const addrinfo* address = addresses.get(); address != nullptr;
         address = address->ai_next) {
      Socket candidate(socket(address->ai_family, SOCK_STREAM | socket_flags, 0));
      error =
          ::connect(candidate.descriptor_, address->ai_addr, address->ai_addrlen) == 0 ? 0 : errno;
      if (error == EINPROGRESS) {
        error = ETIMEDOUT;
        socklen_t size = sizeof error;
        if (candidate.wait_for(POLLOUT, std::min(deadline, Clock::now() + std::chrono::seconds(5))))
          getsockopt(candidate.descriptor_, SOL_SOCKET, SO_ERROR, &error, &size);
      }
      // A socket that was given the very port that it is calling connects to itself.
      if (error == 0 && candidate.local() != endpoint_of(candidate.descriptor_, getpeername))
        return candidate;
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  } while (Clock::now() < deadline);
  fail("rendezvous: rank 0 did not answer at {}:{} within the timeout: {}", where.host, where.port,
       std::strerror(error));
}

Socket::~Socket() {
  if (descriptor_ >= 0) close(descriptor_);
}

Endpoint Socket::local() const { return endpoint_of(descriptor_, getsockname); }

std::optional<Socket> Socket::accept() const {
  const int accepted = accept4(descriptor_, nullptr, nullptr, socket_flags);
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
