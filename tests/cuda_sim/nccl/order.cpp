// NCCL's rules for several communicators and threads. Breaking one deadlocks a real card only now
// and then; here it is a fault at once.

#include <algorithm>
#include <set>

#include "cuda_sim/nccl/communicator.h"

namespace cuda_sim::nccl {
namespace {

using Meetings = std::vector<std::weak_ptr<Meeting>>;

struct Launches {
  struct Last {
    const Communicator* communicator = nullptr;
    Meetings meetings;
  };
  std::map<int, Last> by_device;
  Meetings incomplete;
  bool separate_processes = false;
};

bool is_running(const std::shared_ptr<Meeting>& meeting) {
  return meeting && !meeting->done &&
         std::ranges::any_of(meeting->calls, [](const std::optional<Call>& call) {
           return call && !call->communicator->aborted;
         });
}

/// `searched` says how far each stream has been looked through.
bool depends_on(const Point& point, const Point& target,
                std::map<const Stream*, std::uint64_t>& searched) {
  if (reached(point)) return false;
  if (point.stream == target.stream && point.count >= target.count) return true;
  const Stream& stream = *point.stream;
  const std::uint64_t first = std::max(searched[&stream], stream.finished);
  searched[&stream] = std::max(first, point.count);
  for (std::uint64_t i = first; i < point.count; ++i) {
    for (const Point& earlier : stream.queue[i - stream.finished].after) {
      if (depends_on(earlier, target, searched)) return true;
    }
  }
  return false;
}

bool waits_for_itself(const Meeting& meeting) {
  std::set<const Meeting*> seen;
  for (Meetings open = meeting.after; !open.empty();) {
    const std::shared_ptr<Meeting> earlier = open.back().lock();
    open.pop_back();
    if (earlier.get() == &meeting) return true;
    if (is_running(earlier) && seen.insert(earlier.get()).second)
      open.insert(open.end(), earlier->after.begin(), earlier->after.end());
  }
  return false;
}

}  // namespace

void check_stream_order(const Communicator& communicator, const StreamPtr& stream) {
  const Communicator* other = immortal<Launches>().by_device[communicator.device].communicator;
  if (other == nullptr || other == &communicator || other->aborted || reached(other->last_call))
    return;
  std::map<const Stream*, std::uint64_t> searched;
  if (depends_on(end_of(stream), other->last_call, searched)) return;
  raise_fault(cudaErrorLaunchFailure,
              fmt::format("nothing orders the kernels of two communicators on device {}",
                          communicator.device));
}

void note_launch(const Communicator& communicator,
                 const std::vector<std::shared_ptr<Meeting>>& meetings) {
  auto& launches = immortal<Launches>();
  Launches::Last& last = launches.by_device[communicator.device];
  for (const std::shared_ptr<Meeting>& meeting : meetings) {
    meeting->after.insert(meeting->after.end(), last.meetings.begin(), last.meetings.end());
    launches.incomplete.emplace_back(meeting);
    if (!waits_for_itself(*meeting)) continue;
    raise_fault(cudaErrorLaunchTimeout,
                fmt::format("deadlock: device {} and a peer launch their calls in different "
                            "orders, and not in one group",
                            communicator.device));
  }
  last = {&communicator, {meetings.begin(), meetings.end()}};
  std::erase_if(launches.incomplete, [](const std::weak_ptr<Meeting>& weak) {
    const std::shared_ptr<Meeting> meeting = weak.lock();
    return !is_running(meeting) || std::ranges::none_of(meeting->calls, std::logical_not());
  });
}

}  // namespace cuda_sim::nccl

namespace cuda_sim {

void note_device_wide_call(const char* name) {
  const auto& launches = immortal<nccl::Launches>();
  const auto waits = [](const auto& meeting) { return nccl::is_running(meeting.lock()); };
  if (launches.separate_processes || std::ranges::none_of(launches.incomplete, waits)) return;
  raise_fault(cudaErrorLaunchTimeout,
              fmt::format("deadlock: {} blocks the launch that an NCCL kernel waits for", name));
}

void pretend_separate_processes(bool separate) {
  const Lock lock;
  immortal<nccl::Launches>().separate_processes = separate;
}

}  // namespace cuda_sim
