#pragma once

#include <cstdint>
#include <string_view>

namespace shardgrad {
namespace detail {

class Recorder;

/// Where the calling thread's spans go. Without a trace, a span costs only a test of `recorder`.
struct Tracing {
  Recorder* recorder = nullptr;
  int lane = 0;
};
inline thread_local Tracing tracing;

}  // namespace detail

/// A named span in the calling rank's trace, if one is running, until the end of the scope.
class [[nodiscard]] TraceScope {
 public:
  /// Starts the span. `category` is not copied, so it must be a string literal.
  explicit TraceScope(std::string_view name, const char* category = "user") {
    if (detail::tracing.recorder != nullptr) begin(name, category);
  }
  TraceScope(const TraceScope&) = delete;
  TraceScope& operator=(const TraceScope&) = delete;
  ~TraceScope() { end(); }

  /// Ends the span before the scope ends.
  void end() noexcept {
    if (open_ != nullptr) finish();
  }

 private:
  struct Open;

  void begin(std::string_view name, const char* category);
  void finish() noexcept;

  Open* open_ = nullptr;
};

}  // namespace shardgrad
