#include "shardgrad/distributed/run.h"

#include <sched.h>

#include <atomic>
#include <charconv>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <set>
#include <thread>

#include "shardgrad/core/cuda.h"
#include "shardgrad/core/random.h"
#include "shardgrad/core/rank.h"
#include "shardgrad/core/scoped.h"
#include "shardgrad/distributed/backends/mpi.h"
#include "shardgrad/distributed/backends/threads.h"
#include "shardgrad/distributed/comm/communicator.h"
#include "shardgrad/kernels/threads.h"

namespace shardgrad {
namespace detail {
namespace {

using Body = std::function<void(dist::ProcessGroup&)>;
using namespace std::chrono_literals;

constexpr int most_thread_ranks = 1024;

std::optional<int> count_from_environment(const char* name) {
  const char* text = std::getenv(name);
  if (text == nullptr || *text == '\0') return std::nullopt;
  int count = 0;
  const auto [end, error] = std::from_chars(text, text + std::strlen(text), count);
  check(error == std::errc() && *end == '\0' && count > 0, "{} must be a positive number, got '{}'",
        name, text);
  return count;
}

/// The number of processes that an MPI launcher started, if one did.
std::optional<int> launched_processes() {
  for (const char* name : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"}) {
    if (const std::optional<int> count = count_from_environment(name)) return count;
  }
  return std::nullopt;
}

int threads_per_rank(const dist::RunOptions& options, int ranks_sharing_cores) {
  if (options.threads != 0) return options.threads;
  if (std::getenv("OMP_NUM_THREADS") != nullptr) return get_num_threads();
  cpu_set_t cores{};
  sched_getaffinity(0, sizeof cores, &cores);
  return std::max(std::min(CPU_COUNT(&cores) / ranks_sharing_cores, get_num_threads()), 1);
}

GroupSettings group_settings(const dist::RunOptions& options, int local_rank, int local_size) {
  const bool nccl =
      options.backend == dist::Backend::detect || options.backend == dist::Backend::nccl;
  return {std::chrono::duration<double>(options.timeout_seconds), nccl, local_rank, local_size};
}

void print_error(const std::exception_ptr& failure) {
  try {
    std::rethrow_exception(failure);
  } catch (const std::exception& error) {
    fmt::print(stderr, "error: {}\n", error.what());
  } catch (...) {
    fmt::print(stderr, "error: an exception that is not a std::exception\n");
  }
}

/// `on_failure` runs while the exception is current, and before the communicator's stream is
/// joined.
void run_rank(const Body& body, std::unique_ptr<Transport> transport, int threads,
              const GroupSettings& settings, const std::function<void()>& on_failure) {
  const Scoped identity(this_rank(), RankIdentity{transport->rank(), transport->size()});
  const int previous_threads = get_num_threads();
  std::shared_ptr<Communicator> communicator;
  try {
    set_num_threads(threads);
    communicator = std::make_shared<Communicator>(std::move(transport), settings);
    dist::ProcessGroup world(communicator);
    body(world);
    communicator->leave();
  } catch (...) {
    on_failure();
  }
  set_num_threads(previous_threads);
}

void run_under_mpi(const Body& body, const dist::RunOptions& options) {
  MpiJob job = join_mpi_job();
  const int rank = job.world->rank();
  const int size = job.world->size();
  check(size == launched_processes().value_or(size),
        "the launcher started {} processes but MPI connected {}: use the launcher of the MPI that "
        "this was built with",
        launched_processes().value_or(size), size);
  std::exception_ptr failure;
  run_rank(body, std::move(job.world),
           threads_per_rank(options, std::max(job.ranks_sharing_cores, 1)),
           group_settings(options, job.local_rank, job.local_size), [&] {
             failure = std::current_exception();
             if (size == 1) return;
             // Most errors strike every rank alike. Rank 0 gets a head start, so that one message
             // appears.
             if (rank != 0) std::this_thread::sleep_for(1s);
             print_error(failure);
             abort_mpi_job();
           });
  if (failure) std::rethrow_exception(failure);
}

class ThreadJob {
 public:
  ThreadJob(const Body& body, const dist::RunOptions& options, int ranks)
      : body_(body),
        options_(options),
        ranks_(ranks),
        threads_(threads_per_rank(options, ranks)),
        hub_(std::make_shared<ThreadHub>(ranks)) {
    for (int rank = 0; rank < ranks; ++rank) running_.insert(rank);
  }

  void run() {
    if (ranks_ == 1) {
      serve(0);
    } else {
      std::vector<std::jthread> threads;
      for (int rank = 0; rank < ranks_; ++rank) start(rank, threads);
      supervise();
    }
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  void start(int rank, std::vector<std::jthread>& threads) {
    try {
      threads.emplace_back([this, rank, generator = Generator::current()] {
        Generator::current() = generator;  // a seed set before the ranks start holds for all
        serve(rank);
      });
    } catch (const std::system_error&) {
      record_failure(rank);
      record_end(rank);
    }
  }

  void serve(int rank) {
    run_rank(body_, hub_->connect(rank), threads_, group_settings(options_, rank, ranks_),
             [&] { record_failure(rank); });
    record_end(rank);
  }

  void record_failure(int rank) {
    const std::scoped_lock lock(mutex_);
    if (!failure_) failure_ = std::current_exception();
    hub_->abort(rank);
  }

  void record_end(int rank) {
    const std::scoped_lock lock(mutex_);
    running_.erase(rank);
    changed_.notify_all();
  }

  /// After a failure the other ranks throw at their next collective. One that never gets there
  /// cannot be joined, so the process has to end.
  void supervise() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return running_.empty() || failure_; });
    if (changed_.wait_for(lock, 5s, [&] { return running_.empty(); })) return;
    print_error(failure_);
    fmt::print(stderr, "exiting without waiting for {}\n",
               name_ranks(std::vector(running_.begin(), running_.end())));
    std::fflush(nullptr);
    std::_Exit(EXIT_FAILURE);
  }

  const Body& body_;
  const dist::RunOptions& options_;
  int ranks_;
  int threads_;
  std::shared_ptr<ThreadHub> hub_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::set<int> running_;
  std::exception_ptr failure_;
};

}  // namespace

int run_as_main(const std::function<int(dist::ProcessGroup&)>& body,
                const dist::RunOptions& options) {
  std::atomic<int> status = EXIT_SUCCESS;
  try {
    dist::spawn(
        [&](dist::ProcessGroup& world) {
          if (const int own = body(world); own != EXIT_SUCCESS) status = own;
        },
        options);
  } catch (...) {
    print_error(std::current_exception());
    return EXIT_FAILURE;
  }
  return status;
}

}  // namespace detail

void dist::spawn(const std::function<void(ProcessGroup&)>& body, const RunOptions& options) {
  using namespace detail;
  check(options.timeout_seconds > 0, "run: the timeout must be positive, got {}",
        options.timeout_seconds);
  const std::optional<int> launched = launched_processes();
  const int ranks =
      options.ranks != 0 ? options.ranks : count_from_environment("SHARDGRAD_RANKS").value_or(1);
  check(ranks >= 1 && ranks <= most_thread_ranks, "run: expected 1 to {} ranks, got {}",
        most_thread_ranks, ranks);
  // Carrying on would train several copies that never talk to each other.
  check(launched || std::getenv("RANK") == nullptr ||
            count_from_environment("WORLD_SIZE").value_or(1) == 1,
        "run: RANK and WORLD_SIZE are set, but this build cannot join such a job; use mpirun, or "
        "threads");

  check(options.backend != Backend::nccl || cuda::is_available(),
        "backend nccl: there is no CUDA device");
  if (options.backend == Backend::mpi || (options.backend != Backend::threads && launched)) {
    check(launched || ranks == 1, "backend mpi: start {} ranks with mpirun -n {}", ranks, ranks);
    run_under_mpi(body, options);
  } else {
    check(launched.value_or(1) == 1, "backend threads: cannot connect the launcher's {} processes",
          launched.value_or(1));
    ThreadJob(body, options, ranks).run();
  }
}

}  // namespace shardgrad
