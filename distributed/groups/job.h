#pragma once

#include "shardgrad/core/recorder.h"
#include "shardgrad/distributed/groups/signature.h"
#include "shardgrad/distributed/transport/transport.h"

namespace shardgrad::detail {

/// Up to this many ranks, each sends straight to all others: rounds would save no message.
inline constexpr int few_ranks = 3;

inline std::int64_t total_size(const std::vector<Message>& messages) {
  std::int64_t total = 0;
  for (const Message& message : messages) total += std::ssize(message.bytes);
  return total;
}

/// A stretch of a buffer, in bytes.
struct Extent {
  std::int64_t first = 0;
  std::int64_t size = 0;

  Bytes in(Bytes buffer) const { return buffer.subspan(first, size); }
};

/// What a rank sends to one peer from its input, and where that peer's bytes go in its output.
struct Route {
  Extent sent;
  Extent received;
};

/// A collective's span in a trace, while it is being filled in.
struct Recording {
  std::shared_ptr<Recorder> recorder;
  Span span;
  Span::Communication facts;
};

/// A collective, with its memory on the host or on a GPU. In an all-reduce and in a broadcast,
/// `input` and `output` are the same buffer.
struct Job {
  Signature signature;
  Bytes input;
  Bytes output;
  std::optional<dist::Link> link;  // the network to simulate, if any
  /// One for each rank, in an all-to-all and in a gather of unequal lengths.
  std::vector<Route> routes;
  std::shared_ptr<Recording> recording;  // null unless it is traced

  /// Calls `work`, which moves the data, and ends the span. On a GPU it is timed in `stream`.
  void record(CUstream_st* stream, const std::function<void()>& work) const {
    if (!recording) return work();
    auto& [recorder, span, facts] = *recording;
    if (stream != nullptr) span.begin = recorder->now(stream);
    work();
    span.end = stream != nullptr ? recorder->now(stream) : Moment::now();
    span.communication = facts;
    recorder->add(std::move(span));
  }
};

}  // namespace shardgrad::detail
