#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "shardgrad/distributed/transport/transport.h"

namespace shardgrad::detail {

struct Endpoint {
  std::string host;
  int port = 0;

  bool operator==(const Endpoint&) const = default;
};

/// A TCP socket that never blocks beyond a deadline.
class Socket {
 public:
  /// Listens on that address only. The exception is a machine's name that resolves to loopback
  /// here, or not at all yet. Other machines may resolve it differently, so the socket then listens
  /// on all addresses. With port 0 the system picks a port.
  static Socket listen(const Endpoint& where);
  /// Keeps trying, because the listener may start later, and its name may be published later.
  static Socket connect(const Endpoint& where, Clock::time_point deadline);

  Socket(Socket&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}
  Socket& operator=(Socket&& other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    return *this;
  }
  ~Socket();

  int descriptor() const { return descriptor_; }
  /// This end's address, with a numeric host.
  Endpoint local() const;
  std::optional<Socket> accept() const;

  // These return false if the connection has ended or the deadline has passed.
  bool send(std::string_view bytes, Clock::time_point deadline) const;
  /// Appends at least one byte and at most `most`.
  bool receive(std::string& bytes, std::size_t most, Clock::time_point deadline) const;

 private:
  explicit Socket(int descriptor) : descriptor_(descriptor) {}
  bool wait_for(short event, Clock::time_point deadline) const;

  int descriptor_;
};

/// Whether a numeric address is one of loopback's.
bool is_loopback(const std::string& host);
/// Whether `host` is neither a numeric address nor localhost.
bool is_machine_name(const std::string& host);

/// How long a rank waits for another before it says so.
inline constexpr std::chrono::seconds silent_wait{20};

/// For `poll`: what is left until the deadline, but at most a second.
int milliseconds_until(Clock::time_point deadline);

}  // namespace shardgrad::detail
