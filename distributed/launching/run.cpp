#include "shardgrad/distributed/launching/run.h"

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <set>
#include <thread>

#include "shardgrad/core/cuda.h"
#include "shardgrad/core/cuda/gpu.h"
#include "shardgrad/core/random.h"
#include "shardgrad/core/rank.h"
#include "shardgrad/core/scoped.h"
#include "shardgrad/distributed/groups/communicator.h"
#include "shardgrad/distributed/launching/cards.h"
#include "shardgrad/distributed/launching/environment.h"
#include "shardgrad/distributed/launching/late_failure.h"
#include "shardgrad/distributed/transport/cores.h"
#include "shardgrad/distributed/transport/gloo.h"
#include "shardgrad/distributed/transport/mpi.h"
#include "shardgrad/distributed/transport/threads.h"
#include "shardgrad/kernels/threads.h"

namespace shardgrad {
namespace detail {
namespace {

using Body = std::function<void(dist::ProcessGroup&)>;
using namespace std::chrono_literals;

constexpr int most_thread_ranks = 1024;

thread_local std::string late_failure;
thread_local int late_status = EXIT_SUCCESS;

int threads_per_rank(const dist::RunOptions& options, int ranks_sharing_cores) {
  if (options.threads != 0) return options.threads;
  if (std::getenv("OMP_NUM_THREADS") != nullptr) return get_num_threads();
  const cpu_set_t cores = usable_cores();
  return std::max(std::min(CPU_COUNT(&cores) / ranks_sharing_cores, get_num_threads()), 1);
}

bool names_nccl(dist::Backend backend) {
  using enum dist::Backend;
  return backend == nccl || backend == mpi_nccl || backend == gloo_nccl;
}

/// What carries tensors on the host: threads, mpi or gloo.
dist::Backend host_backend(dist::Backend asked, const std::optional<Launch>& launch) {
  using enum dist::Backend;
  if (asked == mpi_nccl) return mpi;
  if (asked == gloo_nccl) return gloo;
  if (asked != detect && asked != nccl) return asked;
  if (!launch) return threads;
  return prefers_mpi(*launch) ? mpi : gloo;
}

JobSettings job_settings(const dist::RunOptions& options, int local_rank, int local_size) {
  const bool nccl = options.backend == dist::Backend::detect || names_nccl(options.backend);
  return {std::chrono::duration<double>(options.timeout_seconds), nccl, local_rank, local_size};
}

std::string message_of(const std::exception_ptr& failure) {
  try {
    std::rethrow_exception(failure);
  } catch (const std::exception& error) {
    return error.what();
  } catch (...) {
    return "an exception that is not a std::exception";
  }
}

void print_error(const std::exception_ptr& failure) {
  fmt::print(stderr, "error: {}\n", message_of(failure));
}

bool is_peer_failure(const std::exception_ptr& failure) {
  try {
    std::rethrow_exception(failure);
  } catch (const PeerFailure&) {
    return true;
  } catch (...) {
    return false;
  }
}

/// `on_failure` runs while the exception is current, before the communicator's stream is joined. It
/// is told whether other ranks may still be waiting for this one.
void run_rank(const Body& body, std::unique_ptr<Transport> transport, int threads,
              const JobSettings& settings, const std::function<void(bool)>& on_failure) {
  const Scoped identity(this_rank(), RankIdentity{transport->rank(), transport->size()});
  const Scoped none_yet(late_failure, std::string());
  const Scoped no_status_yet(late_status, EXIT_SUCCESS);
  const int previous_threads = get_num_threads();
  std::shared_ptr<Communicator> communicator;
  bool awaited = transport->size() > 1;
  try {
    set_num_threads(threads);
    communicator = Communicator::world(std::move(transport), settings);
    dist::ProcessGroup world(communicator);
    body(world);
    communicator->leave();
    awaited = false;
    check(late_failure.empty(), "{}", late_failure);
  } catch (...) {
    on_failure(awaited);
  }
  set_num_threads(previous_threads);
}

void run_as_process(const Body& body, const dist::RunOptions& options, ProcessJob job) {
  const int rank = job.world->rank();
  const bool mpi = job.world->name() == std::string_view("mpi");
  const Body with_cards = [&, &transport = *job.world](dist::ProcessGroup& world) {
    std::optional<CardChoice> choice;
    if (world.size() > 1) choice = choose_cards(transport, options.timeout_seconds);
    const Scoped chosen(CardChoice::current(), choice);
    body(world);
  };
  std::exception_ptr failure;
  run_rank(with_cards, std::move(job.world),
           threads_per_rank(options, std::max(job.ranks_sharing_cores, 1)),
           job_settings(options, job.local_rank, job.local_size), [&](bool awaited) {
             failure = std::current_exception();
             // Ranks that have left may be in MPI_Finalize, which an abort must not race.
             if (!awaited) return;
             // Most errors strike every rank alike. The other ranks pause, so that rank 0 can print
             // the error once and end the MPI job for all.
             if (mpi && rank != 0 && !is_peer_failure(failure)) std::this_thread::sleep_for(1s);
             print_error(failure);
             // A rank that only lost a peer pauses. The rank at fault then exits first, which is
             // how the other ranks can name it.
             if (is_peer_failure(failure)) std::this_thread::sleep_for(1s);
             if (mpi) abort_mpi_job();
             std::fflush(nullptr);
             std::_Exit(EXIT_FAILURE);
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
        const cpu_set_t cores = usable_cores();
        sched_setaffinity(0, sizeof cores, &cores);
        Generator::current() = generator;  // a seed set before the ranks start holds for all
        serve(rank);
      });
    } catch (const std::system_error&) {
      record_failure(rank);
      record_end(rank);
    }
  }

  void serve(int rank) {
    run_rank(body_, hub_->connect(rank), threads_, job_settings(options_, rank, ranks_),
             [&](bool /*awaited*/) { record_failure(rank); });
    record_end(rank);
  }

  void record_failure(int rank) {
    const std::exception_ptr failure = std::current_exception();
    const auto headline = [](const std::string& message) {
      return message.substr(0, message.find('\n'));
    };
    std::unique_lock lock(mutex_);
    if (!failure_) {
      failure_ = failure;
    } else if (is_peer_failure(failure) &&
               message_of(failure_).find(headline(message_of(failure))) == std::string::npos) {
      const Scoped unsigned_message(this_rank(), RankIdentity{});
      failure_ = std::make_exception_ptr(Error(message_of(failure_) + '\n' + message_of(failure)));
    }
    if (is_peer_failure(failure)) changed_.wait_for(lock, 1s, [] { return false; });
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

void fail_at_end(const std::string& message) {
  if (late_failure.empty()) late_failure = message;
}

void exit_with(int status) { late_status = status; }

int run_as_main(const std::function<int(dist::ProcessGroup&)>& body,
                const dist::RunOptions& options) {
  std::atomic<int> status = EXIT_SUCCESS;
  try {
    dist::spawn(
        [&](dist::ProcessGroup& world) {
          try {
            if (const int own = body(world); own != EXIT_SUCCESS) late_status = own;
            if (late_status != EXIT_SUCCESS) status = late_status;
          } catch (const Error&) {
            throw;
          } catch (const std::exception& error) {
            throw Error(error.what());  // which adds the rank
          }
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
  const std::optional<Launch> launch = detect_launch();
  const int processes = launch ? launch->world_size : 1;
  const int ranks =
      options.ranks != 0 ? options.ranks : number_from_environment("SHARDGRAD_RANKS").value_or(1);
  check(ranks >= 1 && ranks <= most_thread_ranks, "run: expected 1 to {} ranks, got {}",
        most_thread_ranks, ranks);
  check(!names_nccl(options.backend) || cuda::is_available(),
        "backend nccl: there is no CUDA device");
  if (!launch && ranks == 1 && options.ranks == 0) warn_of_idle_tasks();

  const Backend host = host_backend(options.backend, launch);
  if (host == Backend::threads) {
    check(processes == 1, "backend threads: cannot connect the launcher's {} processes", processes);
    ThreadJob(body, options, ranks).run();
  } else if (host == Backend::mpi) {
    check(launch || ranks == 1, "backend mpi: start {} ranks with mpirun -n {}", ranks, ranks);
    ProcessJob job = join_mpi_job();
    check(!launch || job.world->size() == processes,
          "the launcher started {} processes but MPI connected {}: use the launcher of {}, which "
          "this was built with",
          processes, job.world->size(), linked_mpi() == Mpi::open_mpi ? "Open MPI" : "MPICH");
    run_as_process(body, options, std::move(job));
  } else {
    check(launch || ranks == 1,
          "backend gloo: start {} ranks with shardgrad run --nproc_per_node={}", ranks, ranks);
    const Launch own = launch.value_or(Launch{.world_size = 1});
    RendezvousSettings settings = rendezvous_settings(own, options.timeout_seconds);
    if (processes == 1)
      settings = {.master = {"127.0.0.1"}, .deadline = settings.deadline};  // nobody will call
    const Scoped identity(this_rank(), RankIdentity{own.rank, own.world_size});
    ProcessJob job = join_gloo_job(settings);
    if (own.launcher == Launcher::torchrun) {
      job.local_rank = number_from_environment("LOCAL_RANK", 0).value_or(job.local_rank);
      job.local_size = number_from_environment("LOCAL_WORLD_SIZE").value_or(job.local_size);
    }
    run_as_process(body, options, std::move(job));
  }
}

std::optional<Device> dist::own_card(const ProcessGroup& world) {
  const std::optional<detail::CardChoice>& choice = detail::CardChoice::current();
  if (choice ? choice->own < 0 : cuda::device_count() < world.local_size()) return std::nullopt;
  return cuda::device(choice ? choice->own : world.local_rank());
}

std::vector<std::string> dist::available_backends() {
  std::vector<std::string> names{"threads"};
#ifdef SHARDGRAD_WITH_MPI
  names.emplace_back("mpi");
#endif
#ifdef SHARDGRAD_WITH_GLOO
  names.emplace_back("gloo");
#endif
  if (detail::built_with_cuda) names.emplace_back("nccl");
  return names;
}

}  // namespace shardgrad
