#include "cuda_sim/kernels/grid.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <numeric>
#include <utility>
#include <vector>

#include "cuda_sim/kernels/fiber.h"
#include "cuda_sim/machine/nan_byte.h"

uint3 threadIdx;
uint3 blockIdx;
dim3 blockDim;
dim3 gridDim;

namespace cuda_sim {
namespace {

constexpr unsigned lanes = warpSize;

struct Thread {
  uint3 index;
  WarpOperation operation;
  /// Null until the thread first has to wait, so that one that never does costs no switch.
  Fiber* fiber;
  unsigned mask;
  unsigned source;
  std::uint64_t value;
  std::uint64_t result;
};

/// Sets of lanes. A live lane that is neither ready nor meeting its warp is at the barrier.
struct Warp {
  unsigned live;
  unsigned ready;
  unsigned meeting;
};

unsigned lowest(unsigned set) { return std::countr_zero(set); }

uint3 unflatten(std::uint64_t index, dim3 size) {
  return {static_cast<unsigned>(index % size.x), static_cast<unsigned>(index / size.x % size.y),
          static_cast<unsigned>(index / size.x / size.y)};
}

/// Runs blocks one after another. In a block, each warp runs until it exits or meets a barrier.
class Runner {
 public:
  std::string run(const std::function<void()>& body) {
    body_ = &body;
    thread_count_ = blockDim.x * blockDim.y * blockDim.z;
    warp_count_ = (thread_count_ + lanes - 1) / lanes;
    for (unsigned id = 0; id < thread_count_; ++id) threads_[id] = {unflatten(id, blockDim)};
    std::iota(warp_order_.begin(), warp_order_.end(), 0);

    // A stride coprime to the count visits every block once, without a table.
    blocks_left_ = block_count_ = std::uint64_t{gridDim.x} * gridDim.y * gridDim.z;
    block_ = draw() % block_count_;
    block_stride_ = draw() % block_count_;
    while (std::gcd(block_stride_, block_count_) != 1) ++block_stride_;

    start_block();
    pick_thread();
    running_ = &host_;
    switch_to(idle_fiber());
    if (failure_.empty()) return {};
    idle_.clear();
    fibers_.clear();
    return std::exchange(failure_, {});
  }

  unsigned lane() const { return lane_; }

  std::uint64_t meet_warp(WarpOperation operation, unsigned mask, std::uint64_t value,
                          unsigned source) {
    if ((mask >> lane_ & 1U) == 0) fail("a lane is missing from its own mask");
    Thread& self = *thread_;
    self.operation = operation;
    self.mask = mask;
    self.value = value;
    self.source = source;
    warp_->meeting |= 1U << lane_;
    suspend();
    return self.result;
  }

  int meet_block(int line, bool vote) {
    if (arrived_++ > 0 && line != barrier_line_) {
      fail("divergent barrier: threads wait on lines {} and {}", barrier_line_, line);
    }
    barrier_line_ = line;
    votes_ += vote ? 1 : 0;
    suspend();
    return last_votes_;
  }

  /// Abandons the grid. Exceptions cannot leave a fiber, so `run` returns the reason.
  template <class... Args>
  [[noreturn, gnu::noinline]] void fail(fmt::format_string<Args...> reason, Args&&... args) {
    failure_ = fmt::format(reason, std::forward<Args>(args)...) +
               fmt::format(", in block ({}, {}, {})", blockIdx.x, blockIdx.y, blockIdx.z);
    switch_to(host_);
    std::abort();
  }

  std::span<std::byte> shared;
  std::uint64_t (*draw)() = nullptr;

 private:
  static void serve();

  void run_threads() {
    while (true) {
      (*body_)();
      warp_->live &= ~(1U << lane_);
      const bool more = pick_thread();
      if (more && thread_->fiber == nullptr) continue;
      idle_.push_back(running_);
      switch_to(more ? *std::exchange(thread_->fiber, nullptr) : host_);
    }
  }

  void suspend() {
    thread_->fiber = running_;
    pick_thread();
    Fiber* next = std::exchange(thread_->fiber, nullptr);
    if (next != running_) switch_to(next != nullptr ? *next : idle_fiber());
  }

  void switch_to(Fiber& next) { std::exchange(running_, &next)->switch_to(next); }

  Fiber& idle_fiber() {
    if (idle_.empty()) return *fibers_.emplace_back(std::make_unique<Fiber>(serve));
    Fiber* fiber = idle_.back();
    idle_.pop_back();
    return *fiber;
  }

  /// False when the grid is done.
  bool pick_thread() {
    if (warp_->ready == 0 && !find_ready_warp()) return false;
    lane_ = descending_ ? std::bit_width(warp_->ready) - 1 : lowest(warp_->ready);
    warp_->ready &= ~(1U << lane_);
    thread_ = warp_threads_ + lane_;
    threadIdx = thread_->index;
    return true;
  }

  [[gnu::noinline]] bool find_ready_warp() {
    if (warp_->meeting != 0) {
      finish_meetings();
    } else if (turn_ + 1 < warp_count_) {
      enter_warp(turn_ + 1);
    } else if (arrived_ > 0) {
      open_barrier();
    } else if (blocks_left_ > 0) {
      start_block();
    } else {
      return false;
    }
    return true;
  }

  void enter_warp(unsigned turn) {
    turn_ = turn;
    warp_ = &warps_[warp_order_[turn]];
    warp_threads_ = &threads_[warp_order_[turn] * lanes];
  }

  void start_block() {
    --blocks_left_;
    block_ = (block_ + block_stride_) % block_count_;
    blockIdx = unflatten(block_, gridDim);
    if (!shared.empty()) std::memset(shared.data(), nan_byte, shared.size());
    for (unsigned warp = 0; warp < warp_count_; ++warp) {
      warps_[warp].live = ~0U >> (lanes - std::min(lanes, thread_count_ - warp * lanes));
    }
    start_phase();
  }

  void open_barrier() {
    if (arrived_ != thread_count_) {
      fail("divergent barrier: {} of {} threads exited without reaching line {}",
           thread_count_ - arrived_, thread_count_, barrier_line_);
    }
    last_votes_ = votes_;
    start_phase();
  }

  void start_phase() {
    arrived_ = 0;
    votes_ = 0;
    descending_ = draw() % 2 == 0;
    for (unsigned warp = 0; warp < warp_count_; ++warp) {
      warps_[warp].ready = warps_[warp].live;
      warps_[warp].meeting = 0;
      std::swap(warp_order_[warp], warp_order_[draw() % (warp + 1)]);
    }
    enter_warp(0);
  }

  /// No lane of the warp can run, so every group that will ever be complete now is.
  void finish_meetings() {
    for (unsigned unseen = warp_->meeting; unseen != 0;) {
      const Thread& first = warp_threads_[lowest(unseen)];
      unsigned group = 0;
      for (unsigned rest = unseen; rest != 0; rest &= rest - 1) {
        const Thread& other = warp_threads_[lowest(rest)];
        if (other.mask == first.mask && other.operation == first.operation) group |= rest & -rest;
      }
      unseen &= ~group;
      if (group == (first.mask & warp_->live)) finish_meeting(first, group);
    }
    if (warp_->ready == 0) {
      fail("divergent warp: lanes {:#010x} wait for lanes that never join them", warp_->meeting);
    }
  }

  void finish_meeting(const Thread& first, unsigned group) {
    const bool shuffle = first.operation == WarpOperation::shuffle;
    if (shuffle && group != first.mask) {
      fail("a shuffle's mask names exited lanes {:#010x}", first.mask & ~group);
    }
    unsigned votes = 0;
    for (unsigned rest = shuffle ? 0 : group; rest != 0; rest &= rest - 1) {
      if (warp_threads_[lowest(rest)].value != 0) votes |= rest & -rest;
    }
    for (unsigned rest = group; rest != 0; rest &= rest - 1) {
      Thread& thread = warp_threads_[lowest(rest)];
      // Reading a lane outside the mask is allowed, but its value is undefined: NaN here.
      const bool defined = (group >> thread.source & 1U) != 0;
      thread.result = !shuffle ? votes : defined ? warp_threads_[thread.source].value : ~0ULL;
    }
    warp_->meeting &= ~group;
    warp_->ready |= group;
  }

  const std::function<void()>* body_ = nullptr;
  std::string failure_;
  std::uint64_t block_count_ = 0, blocks_left_ = 0, block_ = 0, block_stride_ = 0;

  unsigned thread_count_ = 0, warp_count_ = 0;
  std::array<Thread, 1024> threads_ = {};
  std::array<Warp, 32> warps_ = {};

  // A phase lasts from one barrier to the next.
  std::array<unsigned, 32> warp_order_ = {};
  bool descending_ = false;
  unsigned arrived_ = 0;
  int barrier_line_ = 0, votes_ = 0, last_votes_ = 0;

  unsigned turn_ = 0, lane_ = 0;
  Warp* warp_ = nullptr;
  Thread* warp_threads_ = nullptr;
  Thread* thread_ = nullptr;

  Fiber host_;
  Fiber* running_ = nullptr;
  std::vector<std::unique_ptr<Fiber>> fibers_;
  std::vector<Fiber*> idle_;
};

Runner* runner = nullptr;

void Runner::serve() { runner->run_threads(); }

}  // namespace

std::string run_grid(dim3 grid, dim3 block, std::span<std::byte> shared, std::uint64_t (*draw)(),
                     const std::function<void()>& body) {
  // It is never destroyed, since a static destructor may still run a kernel.
  if (runner == nullptr) runner = new Runner();
  gridDim = grid;
  blockDim = block;
  runner->shared = shared;
  runner->draw = draw;
  return runner->run(body);
}

unsigned lane_index() { return runner->lane(); }

std::uint64_t meet_warp(WarpOperation operation, unsigned mask, std::uint64_t value,
                        unsigned source) {
  return runner->meet_warp(operation, mask, value, source);
}

int meet_block(int line, bool vote) { return runner->meet_block(line, vote); }

void trap() { runner->fail("a thread trapped"); }

}  // namespace cuda_sim

std::byte* shardgrad::cuda::dynamic_shared_memory() { return cuda_sim::runner->shared.data(); }
