#include <atomic>
#include <csignal>
#include <future>
#include <thread>

#include "distributed/models.h"
#include "support/process.h"

namespace {

using namespace support;
using sg::dist::ProcessGroup;
using testing::HasSubstr;

void throw_on_rank_1(ProcessGroup& world) {
  if (world.rank() == 1) sg::matmul(sg::ones({2, 3}), sg::ones({4, 5}));
  world.barrier();
}

void reduce_different_sizes(ProcessGroup& world) {
  world.all_reduce(sg::ones({world.rank() == 1 ? 5 : 4}));
}

void stall_rank_2(ProcessGroup& world) {
  if (world.rank() == 2) std::this_thread::sleep_for(std::chrono::hours(1));
  world.barrier();
}

TEST(Faults, AnExceptionOnOneRankEndsAllAndNamesIt) {
  EXPECT_TRUE(fails_with([] { on_ranks(3, throw_on_rank_1); },
                         {"matmul: inner dimensions differ: [2, 3] and [4, 5] (rank 1)"}));
}

TEST(Faults, DifferentSizesThrowOnEveryRank) {
  std::atomic<int> informed = 0;
  const auto job = [&](ProcessGroup& world) {
    if (fails_with([&] { reduce_different_sizes(world); },
                   {"ranks 0, 2: ", "of 4 float32", "rank 1: ", "of 5 float32"}))
      ++informed;
  };
  // The group stays broken, so swallowing the error does not hide it.
  EXPECT_TRUE(fails_with([&] { on_ranks(3, job); }, {"disagree"}));
  EXPECT_EQ(informed, 3);
}

TEST(Faults, TheAbsentRankIsNamedWithWhatTheOthersDid) {
  std::promise<void> reported;
  const auto job = [&](ProcessGroup& world) {
    world.barrier();
    if (world.rank() == 2) reported.get_future().wait();
    if (world.rank() == 1) {
      try {
        world.all_reduce(sg::ones({2}));
      } catch (const sg::Error&) {
        return;
      }
    }
    if (world.rank() != 0) return;
    EXPECT_TRUE(fails_with([&] { world.broadcast(sg::ones({2}), 0); },
                           {"rank 2 did not reach", "rank 0: collective 2, broadcast",
                            "rank 1: collective 2, all_reduce"}));
    reported.set_value();
  };
  EXPECT_THROW(on_ranks(3, job, 1), sg::Error);
}

TEST(Faults, ARankThatLeavesEarlyIsNamedAtOnce) {
  const auto job = [](ProcessGroup& world) {
    for (int step = 0; step < (world.rank() == 0 ? 3 : 5); ++step) world.all_reduce(sg::ones({1}));
  };
  EXPECT_TRUE(
      fails_with([&] { on_ranks(2, job, 1000); }, {"rank 0: left", "rank 1: collective 4"}));
}

TEST(Faults, ARankThatLeavesIsNamedToSubGroupsAndReceivers) {
  const auto in_a_group = [](ProcessGroup& world) {
    const ProcessGroup odd = world.split(world.rank() % 2);
    if (world.rank() == 1) odd.barrier();
  };
  EXPECT_TRUE(fails_with([&] { on_ranks(4, in_a_group, 1000); },
                         {"rank 3: left", "rank 1: collective 1, barrier"}));
  const auto receiving = [](ProcessGroup& world) {
    if (world.rank() == 0) world.recv(sg::empty({2}), 2);
  };
  EXPECT_TRUE(
      fails_with([&] { on_ranks(3, receiving, 1000); }, {"rank 2: left", "recv of 2 float32"}));
}

TEST(Faults, AChainOfWaitsLeadsToTheRankAtFault) {
  const auto job = [](ProcessGroup& world) {
    if (world.rank() == 2) std::this_thread::sleep_for(std::chrono::seconds(2));
    if (world.rank() == 1) std::this_thread::sleep_for(std::chrono::milliseconds(100));
    if (world.rank() < 2) world.recv(sg::empty({1}), world.rank() + 1);
  };
  EXPECT_TRUE(fails_with([&] { on_ranks(3, job, 0.5); }, {"rank 2 did not reach"}));
}

TEST(Faults, ASendAndItsReceiveMustAgree) {
  const auto job = [](ProcessGroup& world) {
    world.rank() == 0 ? world.send(sg::ones({4}), 1) : world.recv(sg::empty({5}), 0);
  };
  EXPECT_TRUE(fails_with([&] { on_ranks(2, job); }, {"of 4 float32", "of 5 float32"}));
}

TEST(Faults, DifferentModelsAreRefusedByName) {
  const auto job = [](ProcessGroup& world) {
    sg::dist::DDP(make_stack(2, 4 + world.rank()), world);
  };
  EXPECT_TRUE(fails_with([&] { on_ranks(2, job); }, {"scale float32 [4]", "scale float32 [5]"}));
}

TEST(Faults, RunGivesAnExitStatus) {
  EXPECT_EQ(sg::dist::run([](ProcessGroup& world) { world.barrier(); }, {.ranks = 2}), 0);
  EXPECT_EQ(sg::dist::run([](ProcessGroup& world) { return 7 * world.rank(); }, {.ranks = 2}), 7);
  EXPECT_EQ(sg::dist::run(throw_on_rank_1, {.ranks = 2}), 1);
}

// These end their process, so the tests below run them as programs.
TEST(DoomedJob, DISABLED_Throws) { EXPECT_NO_THROW(on_ranks(3, throw_on_rank_1)); }
TEST(DoomedJob, DISABLED_Disagrees) { EXPECT_NO_THROW(on_ranks(3, reduce_different_sizes)); }
TEST(DoomedJob, DISABLED_Stalls) { EXPECT_NO_THROW(on_ranks(3, stall_rank_2, 1)); }

TEST(DoomedJob, DISABLED_IsKilled) {
  EXPECT_NO_THROW(on_ranks(
      3,
      [](ProcessGroup& world) {
        world.barrier();
        if (world.rank() == 1) std::raise(SIGKILL);
        world.barrier();
      },
      1000));
}
TEST(DoomedJob, DISABLED_ThrowsSomethingElse) {
  std::exit(sg::dist::run([](ProcessGroup& world) { return std::vector<int>(1).at(world.rank()); },
                          {.ranks = 2}));
}

void expect_job_to_end(const Words& start, const std::string& job, const std::string& cause) {
  const Outcome outcome = run(start + these_tests("DoomedJob.DISABLED_" + job));
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.err, HasSubstr(cause));
}

TEST(Faults, ARingInWhichAllSendFirstNamesTheRemedy) {
  const auto ring = [](ProcessGroup& world) {
    world.send(sg::ones({2}), (world.rank() + 1) % 3);
    world.recv(sg::empty({2}), (world.rank() + 2) % 3);
  };
  EXPECT_TRUE(fails_with([&] { on_ranks(3, ring, 0.3); }, {"did not reach", "send_async"}));
}

TEST(Faults, AStalledThreadEndsTheProcess) {
  expect_job_to_end({}, "Stalls", "rank 2 did not reach");
}

TEST(Faults, EndTheJobUnderMpi) {
  if (!have_mpi()) GTEST_SKIP() << "this build has no MPI";
  expect_job_to_end(mpirun(3), "Throws", "[2, 3] and [4, 5] (rank 1)");
  expect_job_to_end(mpirun(3), "Disagrees", "rank 1: collective 1, all_reduce (sum) of 5 float32");
  for (const int ranks : {3, 6}) expect_job_to_end(mpirun(ranks), "Stalls", "rank 2 did not reach");
  expect_job_to_end(mpirun(6), "Disagrees", "ranks 0, 2, 3, 4, 5: collective 1");
}

TEST(Faults, EndTheJobUnderGloo) {
  if (!have_gloo()) GTEST_SKIP() << "this build has no Gloo, or no launcher";
  expect_job_to_end(launcher(3), "Throws", "[2, 3] and [4, 5] (rank 1)");
  expect_job_to_end(launcher(3), "Disagrees",
                    "rank 1: collective 1, all_reduce (sum) of 5 float32");
  for (const int ranks : {3, 6})
    expect_job_to_end(launcher(ranks), "Stalls", "rank 2 did not reach");
  expect_job_to_end(launcher(6), "Disagrees", "ranks 0, 2, 3, 4, 5: collective 1");
}

TEST(Faults, AKilledRankIsNamedByTheLauncherAndByTheOthers) {
  const Words job = these_tests("DoomedJob.DISABLED_IsKilled");
  if (have_mpi()) {
    EXPECT_EQ(run(mpirun(3) + job).status, 128 + SIGKILL);
  }
  if (!have_gloo()) GTEST_SKIP() << "this build has no Gloo, or no launcher";
  for (const int ranks : {3, 6}) {
    const Outcome outcome = run(launcher(ranks) + Words{"env", "--ignore-signal=TERM"} + job);
    EXPECT_EQ(outcome.status, 128 + SIGKILL);
    EXPECT_THAT(outcome.err,
                testing::ContainsRegex("rank 1 \\(process [0-9]+\\) was killed by signal 9"));
    EXPECT_THAT(
        outcome.err,
        HasSubstr("lost the connection to rank 1, which died or failed, during collective"));
  }
}

TEST(Faults, AnyExceptionNamesItsRank) { expect_job_to_end({}, "ThrowsSomethingElse", "(rank 1)"); }

TEST(Faults, RowsOfDifferentShapesAreNotGathered) {
  const auto job = [](sg::dist::ProcessGroup& world) {
    std::ignore = world.all_gather(sg::ones({6 - 2 * world.rank(), 2 + world.rank()}));
  };
  EXPECT_TRUE(fails_with([&] { on_ranks(2, job); }, {"rows of shape [2]", "rows of shape [3]"}));
}

}  // namespace
