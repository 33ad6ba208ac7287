#pragma once

#include <nccl.h>

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <type_traits>
#include <vector>

#include "cuda_sim/machine/memory.h"
#include "cuda_sim/machine/state.h"
#include "cuda_sim/machine/streams.h"

namespace cuda_sim::nccl {

struct Communicator;

enum class Kind : std::uint8_t { all_reduce, all_gather, reduce_scatter, broadcast, send, receive };

/// One rank's part in a collective or a transfer.
struct Call {
  const char* name = "";
  Kind kind = Kind::all_reduce;
  const void* input = nullptr;
  void* output = nullptr;
  std::size_t count = 0;
  ncclDataType_t type = ncclFloat32;
  ncclRedOp_t reduction = ncclSum;
  /// The root or the peer.
  int other = 0;

  Communicator* communicator = nullptr;
  StreamPtr stream;
  Footprint footprint;
  /// When the stream reaches the call.
  Point arrival;

  bool is_transfer() const { return kind == Kind::send || kind == Kind::receive; }
};

/// The calls that belong together: one for each rank, or a send and then its receive.
struct Meeting {
  std::vector<std::optional<Call>> calls;
  /// Those that were launched just before it, on any of its devices.
  std::vector<std::weak_ptr<Meeting>> after;
  bool stuck = false;
  bool done = false;
};

/// Calls match in order within a channel: a sender and a receiver, or -1 and -1 for collectives.
using Channel = std::pair<int, int>;

/// The ranks that share a unique id.
struct Clique {
  std::vector<std::unique_ptr<Communicator>> members;
  std::map<std::pair<Channel, std::uint64_t>, std::shared_ptr<Meeting>> incomplete;
};

struct Communicator {
  Clique* clique = nullptr;
  int rank = 0;
  int device = 0;
  bool blocking = true;
  bool finalized = false;
  bool aborted = false;
  bool connected = false;
  ncclResult_t error = ncclSuccess;
  /// An injected error, which must not surface in the call that it was injected into.
  ncclResult_t error_when_polled = ncclSuccess;
  /// What a call left to finish in the background. It makes progress only when it is polled, and
  /// returns ncclInProgress until it is done.
  std::function<ncclResult_t()> pending;
  bool polled = false;
  /// The calls so far, by channel and place in the meeting.
  std::map<std::pair<Channel, int>, std::uint64_t> issued;
  Point last_call;

  int size() const { return static_cast<int>(clique->members.size()); }
};

/// Throws unless the communicator is ready for a new call.
Communicator& find_ready(ncclComm_t handle);

/// Waits for the communicator's pending work if it is a blocking one.
ncclResult_t settle(Communicator& communicator);

/// This thread's calls since ncclGroupStart.
struct Group {
  int depth = 0;
  ncclResult_t error = ncclSuccess;
  std::vector<Communicator*> initializing;
  std::vector<Call> calls;
};
Group& group();

std::size_t size_of(ncclDataType_t type);

/// Moves the data of a meeting that all have reached.
void exchange(const Meeting& meeting);

/// Before a launch: a fault unless `stream` waits for the device's last kernel of any other
/// communicator.
void check_stream_order(const Communicator& communicator, const StreamPtr& stream);
/// After it: a fault if the devices' orders of launches now contradict each other.
void note_launch(const Communicator& communicator,
                 const std::vector<std::shared_ptr<Meeting>>& meetings);

/// Reports the violation, and keeps it for ncclGetLastError and ncclGroupEnd.
ncclResult_t refuse(const char* name, const Violation& violation);

/// Runs the body of a library call, which may return a status or throw a Violation.
template <class Body>
ncclResult_t library_call(const char* name, const Body& body) {
  const Lock lock;
  try {
    if constexpr (std::is_void_v<decltype(body())>) {
      body();
      return ncclSuccess;
    } else {
      return body();
    }
  } catch (const Violation& violation) {
    return refuse(name, violation);
  }
}

}  // namespace cuda_sim::nccl
