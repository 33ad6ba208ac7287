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
  /// On that address only, unless it is a machine's name that stands for loopback here, or for
  /// nothing yet: other machines may know it better, so then on all. With port 0 the system picks.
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
  /// With a numeric host.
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

/// Of a numeric host.
bool is_loopback(const std::string& host);
/// Neither a numeric address nor localhost.
bool is_machine_name(const std::string& host);

/// How long a rank waits for another before it says so.
inline constexpr std::chrono::seconds silent_wait{20};

/// For `poll`: what is left until the deadline, but at most a second.
int milliseconds_until(Clock::time_point deadline);

}  // namespace shardgrad::detail
