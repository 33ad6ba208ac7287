#include "grading/checks.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <csignal>
#include <limits>
#include <string_view>

#include "cuda_kernels.h"
#include "races.h"

// The linker puts all static variables, and so the simulator's shared memory, between these two.
extern "C" char etext, end;

namespace {

using namespace course;

/// What one thread did. For a launch, each figure is the highest of any thread.
struct Effort {
  int steps = 0;
  int barriers = 0;
  int warp_barriers = 0;
  int shuffles = 0;
  int accesses = 0;  // to global memory
};
Effort by_thread[max_block_size];

/// A kernel's argument in global memory, and what the launch did with it.
struct GlobalArray {
  GlobalArray(std::string name, const Tensor& tensor)
      : name(std::move(name)), data(tensor.data_ptr<float>()), size(tensor.numel()) {}

  std::string name;
  const float* data;
  std::int64_t size;
  /// For each block and thread, the elements that it used, in order.
  std::map<std::pair<unsigned, unsigned>, std::vector<std::int64_t>> used;

  /// Compares each lane's first, second and later accesses with those of the next lane.
  void expect_coalesced(const std::string& launch) const {
    int pairs = 0;
    int far_apart = 0;
    std::string example;
    for (const auto& [place, own] : used) {
      const auto [block, thread] = place;
      const auto next = used.find({block, thread + 1});
      if (next == used.end() || (thread + 1) % warpSize == 0) continue;
      const std::vector<std::int64_t>& other = next->second;
      for (std::size_t i = 0; i < own.size() && i < other.size(); ++i) {
        ++pairs;
        if (std::abs(own[i] - other[i]) <= 1 || ++far_apart > 1) continue;
        example = fmt::format("thread {0} uses {1}[{2}] while thread {3} uses {1}[{4}]", thread,
                              name, own[i], thread + 1, other[i]);
      }
    }
    // Where one lane has an element more than the next, their later accesses are out of step.
    expect(far_apart <= pairs / 2 + warpSize,
           fmt::format("neighbouring lanes must use neighbouring elements, but {} ({})", example,
                       launch));
  }
};

/// What is known about the launch that is running.
struct Watch {
  std::vector<GlobalArray> arrays;
  RaceFinder global_memory;
  RaceFinder shared_memory;
  unsigned block = 0;  // whose shared memory that is
  std::string complaint;
};
Watch watch;
bool is_watching = false;

/// An exception cannot leave a thread's own stack, so the grid is abandoned instead.
[[noreturn]] void abandon(const std::string& complaint) {
  is_watching = false;
  watch.complaint = complaint;
  cuda_sim::trap();
}

bool is_shared(const void* address) {
  return address >= &etext && address < &end && address != &threadIdx && address != &blockIdx &&
         address != &blockDim && address != &gridDim;
}

/// Ignores what is neither shared nor global, which is the thread's own local variables.
void watch_access(const void* address, bool is_write) {
  Effort& own = by_thread[threadIdx.x];
  const Access access{is_write, blockIdx.x, threadIdx.x, own.barriers, own.warp_barriers};
  if (is_shared(address)) {
    if (std::exchange(watch.block, blockIdx.x) != blockIdx.x) watch.shared_memory = {};
    if (const Access* other = watch.shared_memory.note(address, access))
      abandon(describe_race(*other, access, "a place in shared memory"));
    return;
  }
  for (GlobalArray& array : watch.arrays) {
    if (address < array.data || address >= array.data + array.size) continue;
    const std::int64_t index = static_cast<const float*>(address) - array.data;
    ++own.accesses;
    array.used[{blockIdx.x, threadIdx.x}].push_back(index);
    if (const Access* other = watch.global_memory.note(address, access))
      abandon(describe_race(*other, access, fmt::format("{}[{}]", array.name, index)));
  }
}

std::uint64_t random_state = 0;
std::uint64_t draw() {
  random_state = random_state * 6364136223846793005U + 1442695040888963407U;
  return random_state >> 33U;
}

struct Launch {
  unsigned blocks;
  unsigned threads;
  int seed;  // chooses the order of the blocks, warps and lanes
  int calls = 1;

  std::string name() const {
    return fmt::format(
        "{}{} block{} of {} threads, taking turns in random order number {}",
        calls == 1 ? "" : fmt::format("one call alone works; this was {} in a row, in ", calls),
        blocks, blocks == 1 ? "" : "s", threads, seed);
  }

  Effort run(const std::function<void()>& kernel, std::vector<GlobalArray> arrays = {}) const {
    Effort most;
    const auto thread = [&] {
      Effort& own = by_thread[threadIdx.x] = {};
      try {
        kernel();
      } catch (const std::exception& error) {
        watch.complaint = error.what();
      }
      if (!watch.complaint.empty()) abandon(watch.complaint);
      most = {.steps = std::max(most.steps, own.steps),
              .barriers = std::max(most.barriers, own.barriers),
              .shuffles = std::max(most.shuffles, own.shuffles),
              .accesses = std::max(most.accesses, own.accesses)};
    };
    random_state = seed;
    watch = {.arrays = std::move(arrays)};
    is_watching = true;
    const std::string broken = cuda_sim::run_grid({blocks}, {threads}, {}, draw, thread);
    is_watching = false;
    expect(broken.empty(),
           fmt::format("{} ({})", watch.complaint.empty() ? broken : watch.complaint, name()));
    return most;
  }
};

void explain_trap(int /*signal*/) {
  constexpr std::string_view message =
      "out of bounds: an index is outside a shared or local array\n";
  _exit(write(STDOUT_FILENO, message.data(), message.size()) < 0 ? 2 : 1);
}

Span<const float> input(const Tensor& x) {
  return {x.data_ptr<float>(), static_cast<int>(x.numel())};
}
Span<float> output(const Tensor& x) { return {x.data_ptr<float>(), static_cast<int>(x.numel())}; }
Tensor unwritten(const sg::Shape& shape) {
  return sg::full(shape, std::numeric_limits<float>::quiet_NaN());
}

/// Small whole numbers, whose sums are exact in any order.
Tensor whole_numbers(const sg::Shape& shape, int seed) {
  return (pattern(shape, seed) * 40 + 50).to(sg::int64).to(sg::float32);
}

using Sum = float (*)(float);

/// Every thread calls `sum` `launch.calls` times. Each `group` of threads should get its own sum.
Effort run_sums(Sum sum, const Launch& launch, std::int64_t group) {
  const int calls = launch.calls;
  const Tensor values = whole_numbers({calls, launch.threads / group, group}, launch.seed + calls);
  const Tensor sums = unwritten(values.shape());
  const float* from = values.data_ptr<float>();
  auto* to = sums.data_ptr<float>();
  const Effort effort = launch.run([&] {
    for (unsigned i = threadIdx.x; i < calls * blockDim.x; i += blockDim.x) to[i] = sum(from[i]);
  });
  const Tensor expected = sg::sum(values, 2, true).expand(values.shape()).contiguous();
  const float* right = expected.data_ptr<float>();
  for (unsigned i = 0; i < calls * launch.threads; ++i) {
    if (to[i] == right[i]) continue;
    throw sg::Error(fmt::format("thread {} got {} from call {}, and should get {} ({})",
                                i % launch.threads, to[i], i / launch.threads + 1, right[i],
                                launch.name()));
  }
  return effort;
}

void check_sum_over_block(Sum sum, const std::vector<unsigned>& sizes) {
  // The large blocks go first, so that they leave stale values in shared memory for the small ones.
  for (const int calls : {1, 3})
    for (const unsigned threads : sizes)
      for (int seed = 0; seed < (threads > 256 ? 2 : 4); ++seed)
        run_sums(sum, {1, threads, seed, calls}, threads);
  const int steps = run_sums(sum, {1, max_block_size, 0}, max_block_size).steps;
  expect(steps < max_block_size,
         fmt::format("one thread took {} steps to sum 1024 values: the threads must share the work",
                     steps));
}

void check_tree() { check_sum_over_block(tree_sum, {1024, 1000, 128, 97, 64, 33, 6, 2, 1}); }

void check_warp() {
  for (const int calls : {1, 3})
    for (int seed = 0; seed < 8; ++seed) run_sums(warp_sum, {1, 96, seed, calls}, warpSize);
  const Effort effort = run_sums(warp_sum, {1, 32, 0}, warpSize);
  expect(effort.barriers == 0, "warp_sum has a barrier, which other warps may never reach");
  expect(effort.shuffles <= 6,
         fmt::format("warp_sum takes {} shuffles, and five are enough", effort.shuffles));
  expect(effort.shuffles > 0, "warp_sum should use shuffles");
}

void check_block() {
  check_sum_over_block(block_sum, {1024, 992, 256, 96, 64, 32});
  const int barriers = run_sums(block_sum, {1, 1024, 0}, 1024).barriers;
  expect(barriers <= 3, fmt::format("block_sum has {} barriers, and may have three", barriers));
}

/// `share` is how many accesses each thread needs if all do the same.
void expect_shared_work(const Effort& effort, std::int64_t share, const Launch& launch) {
  expect(effort.accesses <= 2 * share + 8,
         fmt::format("one thread made {} accesses to global memory where its share is {} ({}): the "
                     "threads must share the work",
                     effort.accesses, share, launch.name()));
  for (const GlobalArray& array : watch.arrays) array.expect_coalesced(launch.name());
}

std::int64_t per_thread(std::int64_t count, std::int64_t threads) {
  return (count + threads - 1) / threads;
}

void check_sum() {
  int seed = 0;
  for (const std::int64_t length : {768, 5003, 100, 1, 0})
    for (const auto& [blocks, threads] : {std::pair{6U, 128U}, {1U, 32U}, {5U, 96U}, {2U, 1024U}}) {
      const Launch launch{blocks, threads, ++seed};
      const Tensor x = whole_numbers({length}, seed);
      const Tensor parts = unwritten({blocks});
      const Effort effort =
          launch.run([from = input(x), to = output(parts)] { partial_sums(from, to); },
                     {{"x", x}, {"parts", parts}});
      expect(sg::all(sg::isfinite(parts)).item<bool>(),
             fmt::format("for {} elements, a part was left as NaN ({})", length, launch.name()));
      expect_close(sg::sum(parts), sg::sum(x),
                   fmt::format("the sum of the parts of {} elements ({})", length, launch.name()),
                   0);
      expect_shared_work(effort, per_thread(length, blocks * threads), launch);
    }
}

struct Rows {
  double mean, spread, eps;
};

void run_layer_norm(const Rows& rows, int width, const Launch& launch) {
  const Tensor x = pattern({launch.blocks, width}, launch.seed) * rows.spread + rows.mean;
  const Tensor weight = pattern({width}, 1) + 2;
  const Tensor bias = pattern({width}, 2);
  const Tensor y = unwritten(x.shape());
  const Effort effort =
      launch.run([x = input(x), weight = input(weight), bias = input(bias), eps = rows.eps,
                  y = output(y)] { normalize_rows(x, weight, bias, static_cast<float>(eps), y); },
                 {{"x", x}, {"weight", weight}, {"bias", bias}, {"y", y}});
  const Tensor expected = sg::composite::layer_norm(x.to(sg::float64), weight.to(sg::float64),
                                                    bias.to(sg::float64), rows.eps);
  expect_close(y, expected.to(sg::float32),
               fmt::format("y for rows of {} values near {}, with eps {} ({})", width, rows.mean,
                           rows.eps, launch.name()),
               rows.mean > 1 ? 3e-3 : 1e-4);
  expect_shared_work(effort, 6 * per_thread(width, launch.threads), launch);
}

void check_layer_norm() {
  int seed = 0;
  for (const Rows& rows : {Rows{0.5, 1, 1e-5}, {0, 0.03, 1e-3}, {300, 0.3, 1e-5}})
    for (const auto& [width, threads] :
         {std::pair{64, 64U}, {1, 32U}, {7, 96U}, {203, 64U}, {1100, 256U}})
      run_layer_norm(rows, width, {3, threads, ++seed});
}

void measure() {
  fmt::print("The barriers and shuffles that a thread goes through in one sum over its block\n");
  fmt::print("threads   tree_sum: barriers   block_sum: barriers   shuffles\n");
  for (const unsigned threads : {32, 64, 128, 256, 512, 1024}) {
    const Effort tree = run_sums(tree_sum, {1, threads, 0}, threads);
    const Effort block = run_sums(block_sum, {1, threads, 0}, threads);
    fmt::print("{:7}{:21}{:22}{:11}\n", threads, tree.barriers, block.barriers, block.shuffles);
  }

  constexpr int width = 512;
  run_layer_norm({.mean = 0, .spread = 1, .eps = 1e-5}, width, {1, 128, 0});
  if (watch.arrays.front().used.empty()) return;  // under a real sanitizer, no access is seen
  fmt::print("\nThe bytes of global memory that normalize_rows reads or writes for each element\n");
  for (const GlobalArray& array : watch.arrays) {
    std::size_t bytes = 0;
    for (const auto& [place, elements] : array.used) bytes += sizeof(float) * elements.size();
    fmt::print("{:>7}{:6.1f}\n", array.name, 1.0 * bytes / width);
  }
}

}  // namespace

// The compiler puts a call to this in every straight run of the answer's code.
extern "C" void __sanitizer_cov_trace_pc() { ++by_thread[threadIdx.x].steps; }

void note_barrier() { ++by_thread[threadIdx.x].barriers; }

void note_warp_barrier(unsigned mask) {
  if (mask != all_lanes) abandon("in this lesson, __syncwarp must be for all lanes of the warp");
  ++by_thread[threadIdx.x].warp_barriers;
}

void note_shuffle() { ++by_thread[threadIdx.x].shuffles; }

void refuse_atomic(const char* name) {
  abandon(fmt::format("this lesson asks you to do without atomic operations, such as {}", name));
}

void note_memory(const void* address, bool is_write) {
  // The watch may share an inline function with the answer, and must not watch itself.
  if (!is_watching) return;
  is_watching = false;
  watch_access(address, is_write);
  is_watching = true;
}

void check_index(long long index, int size) {
  if (index >= 0 && index < size) return;
  throw sg::Error(
      fmt::format("out of bounds: thread {} of block {} uses element {} of an array of {}",
                  threadIdx.x, blockIdx.x, index, size));
}

int main(int argc, char** argv) {
  std::signal(SIGILL, explain_trap);
  return run_lesson(argc, argv,
                    {{"tree", check_tree},
                     {"warp", check_warp},
                     {"block", check_block},
                     {"sum", check_sum},
                     {"layer_norm", check_layer_norm}},
                    measure);
}
