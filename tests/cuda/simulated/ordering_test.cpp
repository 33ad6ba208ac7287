// The library keeps NCCL's rules, which the simulator enforces, whatever order a program calls in.

#include <future>
#include <random>

#include "cuda_sim/control.h"
#include "distributed/counted_job.h"
#include "distributed/wrapping.h"
#include "support/gpt_runs.h"

namespace {

using namespace support;
using namespace std::chrono_literals;
using sg::dist::ProcessGroup;
using sg::dist::Work;
using testing::AllOf;
using testing::Each;
using testing::HasSubstr;
using Body = std::function<void(ProcessGroup&)>;

class Ordering : public testing::Test {
  void TearDown() override {
    cuda_sim::hold_launches(-1);
    cuda_sim::set_seed(0);
    EXPECT_EQ(cuda_sim::take_fault(), "");
    EXPECT_NO_THROW(sg::cuda::synchronize()) << "an error outlived its job";
  }
};
using FourCards = Ordering;

/// Returns each rank's error.
std::vector<std::string> as_processes(int ranks, const Body& body, double timeout = 20) {
  cuda_sim::pretend_separate_processes(true);
  std::vector<std::string> errors = errors_of_counted_job(
      ranks, [&](ProcessGroup& world, const CountingTransport& /*transport*/) { body(world); },
      timeout);
  cuda_sim::pretend_separate_processes(false);
  return errors;
}

void as_threads_and_processes(int ranks, const Body& body) {
  for (int seed = 0; seed < cuda_sim::schedule_count; ++seed) {
    cuda_sim::set_seed(seed);
    on_ranks(ranks, body, 20);
    ASSERT_THAT(as_processes(ranks, body), Each(""));
  }
}

sg::Tensor on_card(const ProcessGroup& world, double value, std::int64_t count = 1) {
  return sg::full({count}, value, {.device = sg::cuda::device(world.rank())});
}

TEST_F(Ordering, RanksMayCallTwoGroupsInOppositeOrders) {
  as_threads_and_processes(2, [](ProcessGroup& world) {
    const std::array groups{world, world.split(0)};
    for (int step = 0; step < 6; ++step) {
      // Only once the steps are warm does rank 1 turn the order round.
      const int first = step < 4 ? 0 : world.rank();
      const std::array sums{on_card(world, step), on_card(world, 10 + world.rank())};
      Work started = groups[first].all_reduce_async(sums[first]);
      groups[1 - first].all_reduce(sums[1 - first]);
      started.wait();
      EXPECT_EQ(sums[0].item(), 2 * step);
      EXPECT_EQ(sums[1].item(), 21);
    }
  });
}

TEST_F(Ordering, SendsMayCrossEachOtherAndACollective) {
  as_threads_and_processes(2, [](ProcessGroup& world) {
    for (int step = 0; step < 4; ++step) {
      const sg::Tensor sum = on_card(world, 1);
      const sg::Tensor theirs = on_card(world, 0);
      Work sending = world.send_async(on_card(world, step + world.rank()), 1 - world.rank());
      if (world.rank() == step % 2) world.all_reduce(sum);
      world.recv(theirs, 1 - world.rank());
      if (world.rank() != step % 2) world.all_reduce(sum);
      while (!sending.is_completed()) std::this_thread::yield();
      EXPECT_EQ(theirs.item(), step + 1 - world.rank());
      EXPECT_EQ(sum.item(), 2);
    }
  });
}

/// Starts a collective or a send on both ranks, of which only rank 0 gets to launch its kernel.
void launch_on_rank_0_only(const ProcessGroup& world, const std::function<void()>& start) {
  world.barrier();
  const std::int64_t before = cuda_sim::counters().nccl_calls;
  cuda_sim::hold_launches(1);
  world.barrier();
  start();
  EXPECT_TRUE(eventually([&] { return cuda_sim::counters().nccl_calls == before + 2; }));
  std::this_thread::sleep_for(50ms);
}

TEST_F(Ordering, APipelinesSendDoesNotHoldBackTheNextComputation) {
  const auto job = [](ProcessGroup& world) {
    const sg::Tensor x = on_card(world, 3);
    launch_on_rank_0_only(world, [&] {
      if (world.rank() == 0) return static_cast<void>(sg::dist::send(x * 2, 1, world));
      EXPECT_EQ(sg::dist::recv(0, world, x.device()).item(), 6);
    });
    if (world.rank() == 1) return;
    EXPECT_EQ((x + 1).item(), 4);
    const auto live_bytes = [&] { return sg::memory_stats(x.device()).live_bytes; };
    EXPECT_EQ(live_bytes(), 8) << "x, and the copy that is on its way";
    cuda_sim::hold_launches(-1);
    EXPECT_TRUE(eventually([&] { return live_bytes() == 4; }));
  };
  on_ranks(2, job, 10);
}

TEST_F(Ordering, ADeviceWideCallWaitsUntilAllThreadsHaveLaunched) {
  on_ranks(2, [](ProcessGroup& world) {
    const sg::Tensor sum = on_card(world, 1);
    const sg::Tensor large = sg::ones({9 << 18});  // so that uploading it pins more memory
    Work work;
    launch_on_rank_0_only(world, [&] { work = world.all_reduce_async(sum); });
    if (world.rank() == 0) large.to(sum.device());
    std::this_thread::sleep_for(200ms);
    cuda_sim::hold_launches(-1);
    work.wait();
    EXPECT_EQ(sum.item(), 2);
  });
}

sg::StateDict after_five_steps(const std::string& strategy, const ProcessGroup& world,
                               sg::Device device, const std::function<void(bool)>& around_last) {
  const auto stack = make_stack(3, 8);
  stack->to(device);
  const auto model = wrap(strategy, stack, world);
  sg::optim::SGD optimizer(model.parameters(), {.lr = 0.1});
  for (int step = 0; step < 5; ++step) {
    if (step == 4) around_last(false);
    optimizer.zero_grad();
    model(input_of(world.rank(), 8).to(device)).sum().backward();
    sg::optim::clip_grad_norm_(model.parameters(), 1);
    optimizer.step();
  }
  around_last(true);
  return model->state_dict();
}

TEST_F(Ordering, AWarmStepIsQueuedBeforeTheOtherProcessBeginsIt) {
  for (const char* strategy : {"ddp", "zero1", "zero2", "fsdp"}) {
    SCOPED_TRACE(strategy);
    std::promise<void> queued;
    const auto job = [&](ProcessGroup& world) {
      const sg::StateDict expected = after_five_steps(strategy, world, sg::cpu, [](bool) {});
      const auto take_turns = [&](bool done) {
        if (done && world.rank() == 0) queued.set_value();
        if (done || world.rank() == 0) return;
        EXPECT_EQ(queued.get_future().wait_for(10s), std::future_status::ready);
      };
      expect_same_state(
          after_five_steps(strategy, world, sg::cuda::device(world.rank()), take_turns), expected);
    };
    EXPECT_THAT(as_processes(2, job), Each(""));
    if (HasFailure()) return;
  }
}

/// The fifth all-reduce of rank 1 is replaced by `instead`.
std::vector<std::string> errors_in_a_warm_loop(const Body& instead, double timeout) {
  const auto job = [&](ProcessGroup& world) {
    for (int step = 0; step < 5; ++step) {
      if (step == 4 && world.rank() == 1) return instead(world);
      const sg::Tensor sum = on_card(world, 1, 4);
      world.all_reduce(sum);
      EXPECT_EQ(sum[0].item(), step < 4 ? 2 : -1) << "the last one must not be read";
    }
  };
  return as_processes(2, job, timeout);
}

TEST_F(Ordering, AMismatchInAWarmLoopIsNamedAndNeverReachesNccl) {
  const auto other_size = [](ProcessGroup& world) { world.all_reduce(on_card(world, 1, 5)); };
  EXPECT_THAT(errors_in_a_warm_loop(other_size, 20),
              Each(AllOf(HasSubstr("rank 0: collective 5, all_reduce (sum) of 4"),
                         HasSubstr("rank 1: collective 5, all_reduce (sum) of 5"))));
  // What comes after the odd one is what NCCL waits for, and must not be taken for it.
  const auto one_more = [](ProcessGroup& world) {
    static_cast<void>(world.barrier_async());
    world.all_reduce(on_card(world, 1, 4));
  };
  EXPECT_THAT(errors_in_a_warm_loop(one_more, 20),
              Each(HasSubstr("rank 1: collective 5, barrier")));
}

TEST_F(Ordering, AProcessThatStallsInAWarmLoopIsNamed) {
  const auto stall = [](ProcessGroup& /*world*/) { std::this_thread::sleep_for(3s); };
  EXPECT_THAT(errors_in_a_warm_loop(stall, 2)[0], HasSubstr("rank 1 did not reach"));
}

/// All ranks draw one list of all-reduces and sends. Each calls its own in batches, and within a
/// batch calls and waits in an order of its own.
void run_a_random_program(const std::vector<ProcessGroup>& groups, unsigned program,
                          unsigned order) {
  struct Call {
    int line;  // calls on one line keep their order: a group, or a sender and a receiver
    std::function<Work()> start;
  };
  const ProcessGroup& world = groups[0];
  const int rank = world.rank();
  std::mt19937 shared(program);
  std::mt19937 own(4 * order + rank);
  std::vector<Call> batch;
  std::vector<std::pair<sg::Tensor, int>> results;
  constexpr int length = 16;
  for (int i = 1; i <= length; ++i) {
    const sg::Tensor value = on_card(world, i * (rank + 1));
    const auto kind = static_cast<int>(shared() % 5);
    const auto from = static_cast<int>(shared() % 4);
    const auto to = static_cast<int>((from + 1 + shared() % 3) % 4);
    if (kind < 3) {
      batch.push_back({kind, [=] { return groups[kind].all_reduce_async(value); }});
      results.emplace_back(value, i * std::array{10, rank < 2 ? 3 : 7, 4 + rank % 2 * 2}[kind]);
    } else if (rank == from) {
      batch.push_back({3 + to, [=] { return world.send_async(value, to); }});
    } else if (rank == to) {
      batch.push_back({7 + from, [=] { return world.recv_async(value, from); }});
      results.emplace_back(value, i * (from + 1));
    }
    if (i < length && own() % 2 == 0) continue;
    const auto turn = static_cast<int>(own() % 11);
    std::vector<Work> works;
    for (int line = 0; line < 11; ++line) {
      for (const Call& call : batch) {
        if (call.line == (line + turn) % 11) works.push_back(call.start());
      }
    }
    batch.clear();
    std::ranges::shuffle(works, own);
    for (Work& work : works) work.wait();
  }
  for (const auto& [value, expected] : results) EXPECT_EQ(value.item(), expected);
}

TEST_F(FourCards, DISABLED_RunRandomPrograms) {
  std::atomic<unsigned> ranks_started = 0;
  as_threads_and_processes(4, [&](ProcessGroup& world) {
    const unsigned program = ranks_started++ / 4;
    const std::vector groups{world, world.split(world.rank() / 2), world.split(world.rank() % 2)};
    for (unsigned order = 0; order < 8; ++order) run_a_random_program(groups, program, order);
  });
}

const Words four_cards{"env", "CUDA_SIM_DEVICES=4"};

TEST_F(FourCards, RunAnyProgramThatRunsOnTheCpu) {
  const Outcome outcome = run(four_cards + these_tests("FourCards.DISABLED_RunRandomPrograms"));
  EXPECT_EQ(outcome.status, 0) << outcome.out << outcome.err;
}

class TwoDimensions : public testing::TestWithParam<const char*> {};

TEST_P(TwoDimensions, MatchTheCpuOnFourCards) {
  const Words command =
      small_model() + words_of("--batch 6 --steps 3 --val-fraction 0.03 --timeout 30 --sample 1");
  expect_same_run(
      train(four_cards + command + words_of("--device cuda --ranks 4") + words_of(GetParam())),
      train(command), 1e-4);
}

INSTANTIATE_TEST_SUITE_P(Nccl, TwoDimensions,
                         testing::Values("--strategy hsdp --shard-size 2",
                                         "--tp 2 --bucket-mb 0.001",
                                         "--pp 2 --accumulate 3 --strategy fsdp",
                                         "--pp 2 --tp 2 --accumulate 3"));

}  // namespace
