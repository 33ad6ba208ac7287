#include "cuda_sim/nccl/communicator.h"

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <set>
#include <string>

namespace cuda_sim::nccl {
namespace {

/// Nothing leaves `cliques`, because queued work may outlive its communicator.
struct Library {
  std::map<std::string, Clique> cliques;
  std::set<const void*> live;
  std::string last_error;
};
Library& library() { return immortal<Library>(); }

Communicator& find(ncclComm_t handle) {
  require(library().live.contains(handle), "{} is not a live communicator", fmt::ptr(handle));
  return *reinterpret_cast<Communicator*>(handle);
}

ncclResult_t progress(Communicator& communicator) {
  if (communicator.pending) {
    const ncclResult_t status = communicator.pending();
    if (status == ncclInProgress) return status;
    communicator.pending = nullptr;
    communicator.polled = false;
    if (status != ncclSuccess) communicator.error = status;
  }
  return state().fault != cudaSuccess ? ncclUnhandledCudaError : communicator.error;
}

ncclResult_t connect(const Clique& clique) {
  if (std::ranges::any_of(clique.members, std::logical_not())) return ncclInProgress;
  std::set<int> devices;
  for (const auto& member : clique.members) {
    if (!devices.insert(member->device).second) {
      const auto message = fmt::format("Duplicate GPU: two ranks use device {}", member->device);
      return refuse("ncclCommInitRank", Violation(ncclInvalidUsage, message));
    }
  }
  return ncclSuccess;
}

bool is_blocking(const ncclConfig_t* config) {
  if (config == nullptr) return true;
  const ncclConfig_t fresh = NCCL_CONFIG_INITIALIZER;
  require(config->magic == fresh.magic, "the configuration lacks NCCL_CONFIG_INITIALIZER");
  require(config->blocking == fresh.blocking || config->blocking == 0 || config->blocking == 1,
          "blocking must be 0 or 1");
  return config->blocking != 0;
}

}  // namespace

Communicator& find_ready(ncclComm_t handle) {
  Communicator& communicator = find(handle);
  require(!communicator.pending, "the communicator's previous call is still in progress");
  require(communicator.error == ncclSuccess, communicator.error, "the communicator has failed");
  return communicator;
}

ncclResult_t settle(Communicator& communicator) {
  if (!communicator.blocking) return ncclInProgress;
  ncclResult_t status = ncclInProgress;
  block_until([&] { return (status = progress(communicator)) != ncclInProgress; });
  return status == ncclInProgress ? ncclUnhandledCudaError : status;
}

Group& group() {
  thread_local Group calls;
  return calls;
}

ncclResult_t refuse(const char* name, const Violation& violation) {
  library().last_error = fmt::format("{}: {}", name, violation.what());
  report(library().last_error);
  const ncclResult_t status = violation.status_or(ncclInvalidArgument);
  if (group().depth > 0) group().error = status;
  return status;
}

}  // namespace cuda_sim::nccl

using namespace cuda_sim;
using namespace cuda_sim::nccl;

ncclResult_t ncclGetVersion(int* version) {
  return library_call(__func__, [&] { non_null(version) = NCCL_VERSION_CODE; });
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  return library_call(__func__, [&] {
    // The name fills the id, so that one that was cut short on its way is unknown.
    const std::string name =
        fmt::format("{:>64}{:>64}", static_cast<long>(getpid()), library().cliques.size());
    std::memcpy(non_null(id).internal, name.data(), NCCL_UNIQUE_ID_BYTES);
    library().cliques[name];
  });
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* handle, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  return library_call(__func__, [&] {
    note_device_wide_call("ncclCommInitRank");
    non_null(handle) = nullptr;
    require(rank >= 0 && rank < size, "there is no rank {} among {}", rank, size);
    const auto found = library().cliques.find(std::string(id.internal, NCCL_UNIQUE_ID_BYTES));
    require(found != library().cliques.end(), ncclSystemError,
            "the id is not from ncclGetUniqueId in this process");
    Clique& clique = found->second;
    if (clique.members.empty()) clique.members.resize(size);
    require(std::ssize(clique.members) == size, ncclInvalidUsage, "ranks disagree on their number");
    require(!clique.members[rank], ncclInvalidUsage, "rank {} has used this id before", rank);

    clique.members[rank] = std::make_unique<Communicator>(
        Communicator{.clique = &clique,
                     .rank = rank,
                     .device = current_device(),
                     .blocking = is_blocking(config),
                     .pending = [&clique] { return connect(clique); }});
    Communicator& communicator = *clique.members[rank];
    *handle = reinterpret_cast<ncclComm_t>(&communicator);
    library().live.insert(*handle);
    announce_change();
    if (group().depth == 0) return settle(communicator);
    group().initializing.push_back(&communicator);
    return ncclSuccess;
  });
}

ncclResult_t ncclCommInitRank(ncclComm_t* handle, int size, ncclUniqueId id, int rank) {
  return ncclCommInitRankConfig(handle, size, id, rank, nullptr);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t* error) {
  return library_call(__func__, [&] {
    Communicator& communicator = find(handle);
    if (!communicator.pending && communicator.error_when_polled != ncclSuccess) {
      communicator.error = communicator.error_when_polled;
      library().last_error = "a test injected this failure";
    }
    // The first look is always too early, so that callers must loop.
    const bool early = communicator.pending && !std::exchange(communicator.polled, true);
    non_null(error) = early ? ncclInProgress : progress(communicator);
  });
}

ncclResult_t ncclCommFinalize(ncclComm_t handle) {
  return library_call(__func__, [&] {
    Communicator& communicator = find_ready(handle);
    require(!communicator.finalized, "the communicator was finalized before");
    communicator.finalized = true;
    communicator.pending = [&communicator] {
      return advance(communicator.last_call) ? ncclSuccess : ncclInProgress;
    };
    return settle(communicator);
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t handle) {
  return library_call(__func__, [&] {
    if (handle == nullptr) return;
    note_device_wide_call("ncclCommDestroy");
    const Point last_call = find_ready(handle).last_call;
    library().live.erase(handle);
    block_until([&] { return advance(last_call); });
  });
}

// The other ranks are not told: they wait until they abort too.
ncclResult_t ncclCommAbort(ncclComm_t handle) {
  return library_call(__func__, [&] {
    if (handle == nullptr) return;
    Communicator& communicator = find(handle);
    communicator.aborted = true;
    communicator.pending = nullptr;
    library().live.erase(handle);
    announce_change();
  });
}

const char* ncclGetErrorString(ncclResult_t result) {
  switch (result) {
    case ncclSuccess:
      return "no error";
    case ncclUnhandledCudaError:
      return "unhandled cuda error";
    case ncclSystemError:
      return "unhandled system error";
    case ncclInternalError:
      return "internal error";
    case ncclInvalidArgument:
      return "invalid argument";
    case ncclInvalidUsage:
      return "invalid usage";
    case ncclRemoteError:
      return "remote process exited or there was a network error";
    case ncclInProgress:
      return "NCCL operation in progress";
    default:
      return "unknown result code";
  }
}

const char* ncclGetLastError(ncclComm_t /*handle*/) {
  const Lock lock;
  thread_local std::string copy;
  copy = library().last_error;
  return copy.c_str();
}
