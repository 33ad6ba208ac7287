#include "shardgrad/distributed/transport/mpi.h"

#include <cstdio>
#include <cstdlib>

#include "shardgrad/core/check.h"
#include "shardgrad/distributed/transport/cores.h"

#ifdef SHARDGRAD_WITH_MPI

#include <mpi.h>
#include <sched.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <future>
#include <thread>

namespace shardgrad::detail {
namespace {

using namespace std::chrono_literals;

// Many MPIs link UCX, which takes over SIGHUP as it loads, even if nohup has asked to ignore it. So
// look at the signal before any library loads, and restore it afterwards. A shared object cannot.
#if defined(__PIE__) || !defined(__PIC__)
bool hangup_was_ignored = false;

void note_hangup() {
  struct sigaction action{};
  sigaction(SIGHUP, nullptr, &action);
  hangup_was_ignored = action.sa_handler == SIG_IGN;
}
[[gnu::used, gnu::section(".preinit_array")]] void (*before_libraries)() = note_hangup;

[[gnu::constructor]] void ignore_hangup_again() {
  if (hangup_was_ignored) std::signal(SIGHUP, SIG_IGN);
}
#endif

void check_mpi(int status, const char* call) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> reason{};
  int length = 0;
  MPI_Error_string(status, reason.data(), &length);
  fail("{} failed: {}", call, reason.data());
}

int rank_in(MPI_Comm communicator) {
  int rank = 0;
  check_mpi(MPI_Comm_rank(communicator, &rank), "MPI_Comm_rank");
  return rank;
}

int size_of(MPI_Comm communicator) {
  int size = 0;
  check_mpi(MPI_Comm_size(communicator, &size), "MPI_Comm_size");
  return size;
}

class MpiTransport : public Transport {
 public:
  explicit MpiTransport(MPI_Comm parent) : Transport("mpi", rank_in(parent), size_of(parent)) {
    // A communicator of our own keeps our messages apart from any that the program sends.
    check_mpi(MPI_Comm_dup(parent, &communicator_), "MPI_Comm_dup");
    MPI_Comm_set_errhandler(communicator_, MPI_ERRORS_RETURN);
  }

  std::vector<int> run(Exchange& exchange, Clock::time_point deadline) override {
    std::vector<MPI_Request> requests;
    std::vector<int> peers;
    std::int64_t fragments = 0;
    const auto post = [&](auto call, const char* call_name, const Message& message) {
      constexpr std::size_t largest_message = std::size_t{1} << 30U;  // counts are ints
      fragments += std::ssize(message.bytes) / (16 << 10);
      for (std::size_t first = 0; first < message.bytes.size(); first += largest_message) {
        const auto count =
            static_cast<int>(std::min(largest_message, message.bytes.size() - first));
        peers.push_back(message.peer);
        check_mpi(call(message.bytes.data() + first, count, MPI_BYTE, message.peer, message.channel,
                       communicator_, &requests.emplace_back()),
                  call_name);
      }
    };
    for (const Message& message : exchange.receives) post(MPI_Irecv, "MPI_Irecv", message);
    for (const Message& message : exchange.sends) post(MPI_Isend, "MPI_Isend", message);
    if (!complete(requests, fragments, deadline)) return give_up(requests, peers);
    if (exchange.consume) exchange.consume();
    return {};
  }

 private:
  /// MPI moves data only while it is polled, and its own waits spin. This thread shares a core with
  /// the rank's computation, so it sleeps between polls once a peer is clearly late.
  static bool complete(std::vector<MPI_Request>& requests, std::int64_t fragments,
                       Clock::time_point deadline) {
    Clock::time_point progressed = Clock::now();
    std::vector<int> finished(requests.size());
    while (true) {
      const Clock::time_point polled = Clock::now();
      int count = 0;
      check_mpi(MPI_Testsome(static_cast<int>(requests.size()), requests.data(), &count,
                             finished.data(), MPI_STATUSES_IGNORE),
                "MPI_Testsome");
      if (count == MPI_UNDEFINED) return true;
      const Clock::time_point now = Clock::now();
      // MPI does not report the fragments of a long message, but a poll that moved one is slow, so
      // a slow poll counts as progress. Polls can be slow for other reasons too, so at most
      // `fragments` of them count.
      if (count > 0 || (now - polled > 2us && fragments-- > 0)) progressed = now;
      if (count == 0 && now > deadline) return false;
      if (now - progressed > 50us)
        std::this_thread::sleep_for(std::min<Clock::duration>((now - progressed) / 16, 1ms));
    }
  }

  static std::vector<int> give_up(std::vector<MPI_Request>& requests,
                                  const std::vector<int>& peers) {
    std::vector<int> absent;
    for (std::size_t i = 0; i < requests.size(); ++i) {
      if (requests[i] == MPI_REQUEST_NULL) continue;
      MPI_Cancel(&requests[i]);
      absent.push_back(peers[i]);
    }
    return absent;
  }

  MPI_Comm communicator_ = MPI_COMM_NULL;  // lives until MPI is finalised
};

/// MPICH over UCX can deadlock in MPI_Finalize. Each rank there waits for its peers to answer a
/// flush, and then answers no more. So a rank that answers while it still polls for its last
/// message gets no answer itself. The pause lets all stop polling before the first one flushes.
void finalise_mpich() {
  constexpr auto patience = 30s;
  MPI_Barrier(MPI_COMM_WORLD);
  std::this_thread::sleep_for(500ms);
  // A rank may be held up for longer than any pause, and a job must not hang on to its machines.
  std::promise<void> finalised;
  const std::jthread watchdog([patience, awaited = finalised.get_future()] {
    if (awaited.wait_for(patience) == std::future_status::ready) return;
    fmt::print(stderr, "error: every rank has finished, but MPI_Finalize has hung for {} s\n",
               patience.count());
    std::fflush(nullptr);
    std::_Exit(EXIT_FAILURE);
  });
  MPI_Finalize();
  finalised.set_value();
}

void finalise_mpi() {
  int finalised = 0;
  MPI_Finalized(&finalised);
  if (finalised != 0) return;
  if (linked_mpi() == Mpi::mpich && size_of(MPI_COMM_WORLD) > 1) return finalise_mpich();
  MPI_Finalize();
}

void start_mpi() {
  int started = 0;
  int level = MPI_THREAD_SINGLE;
  MPI_Initialized(&started);
  if (started != 0) {
    MPI_Query_thread(&level);
  } else {
    check_mpi(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level), "MPI_Init_thread");
  }
  check(level == MPI_THREAD_MULTIPLE,
        "MPI: collectives run on a thread of their own and need MPI_THREAD_MULTIPLE, got level {}",
        level);
  if (started == 0) std::atexit(finalise_mpi);
}

void survey_machine(ProcessJob& job) {
  MPI_Comm machine = MPI_COMM_NULL;
  check_mpi(MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &machine),
            "MPI_Comm_split_type");
  cpu_set_t own = usable_cores();
  std::vector<cpu_set_t> all(size_of(machine));
  check_mpi(MPI_Allgather(&own, sizeof own, MPI_BYTE, all.data(), sizeof own, MPI_BYTE, machine),
            "MPI_Allgather");
  job.local_rank = rank_in(machine);
  job.local_size = size_of(machine);
  MPI_Comm_free(&machine);
  job.ranks_sharing_cores = static_cast<int>(
      std::ranges::count_if(all, [&](const cpu_set_t& cores) { return overlap(cores, own); }));
}

}  // namespace

ProcessJob join_mpi_job() {
  start_mpi();
  ProcessJob job{std::make_unique<MpiTransport>(MPI_COMM_WORLD)};
  survey_machine(job);
  return job;
}

Mpi linked_mpi() {
#ifdef OPEN_MPI
  return Mpi::open_mpi;
#else
  return Mpi::mpich;
#endif
}

void abort_mpi_job() {
  std::fflush(nullptr);
  MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
  std::_Exit(EXIT_FAILURE);
}

}  // namespace shardgrad::detail

#else

namespace shardgrad::detail {

ProcessJob join_mpi_job() {
  fail("backend mpi: this build has no MPI; install it and build again");
}
Mpi linked_mpi() { return Mpi::none; }
void abort_mpi_job() { std::_Exit(EXIT_FAILURE); }

}  // namespace shardgrad::detail

#endif
