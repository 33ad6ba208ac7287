// What every back end must do. The tests start threads, or join the job when run under a launcher.

#include <thread>

#include "distributed/models.h"
#include "support/process.h"

namespace {

using namespace support;
using sg::dist::ProcessGroup;
using sg::dist::ReduceOp;

constexpr int ranks = 3;
constexpr std::array dtypes{sg::uint8,    sg::int32,   sg::int64,  sg::float16,
                            sg::bfloat16, sg::float32, sg::float64};

/// Small whole numbers, so that every dtype holds them and their sums exactly.
sg::Tensor values_of(int rank, std::int64_t count, sg::DType dtype) {
  std::vector<std::int64_t> values(count);
  for (std::int64_t i = 0; i < count; ++i) values[i] = (i * (rank + 2) + rank) % 17 * ranks;
  return sg::from_data(values).to(dtype);
}

sg::Tensor all_values(std::int64_t count, sg::DType dtype) {
  return sg::stack(
      {values_of(0, count, dtype), values_of(1, count, dtype), values_of(2, count, dtype)});
}

sg::Tensor reduced(ReduceOp op, std::int64_t count, sg::DType dtype) {
  const sg::Tensor all = all_values(count, sg::float64);
  if (op == ReduceOp::min || op == ReduceOp::max)
    return (op == ReduceOp::min ? sg::amin : sg::amax)(all, 0, false).to(dtype);
  return (all.sum(0) / (op == ReduceOp::avg ? ranks : 1)).to(dtype);
}

TEST(Collectives, ReduceEveryDtypeAndSize) {
  on_ranks(ranks, [](ProcessGroup& world) {
    for (const sg::DType dtype : dtypes) {
      for (const ReduceOp op : {ReduceOp::sum, ReduceOp::avg, ReduceOp::min, ReduceOp::max}) {
        for (const std::int64_t count : {0, 1, 4, 101}) {
          const sg::Tensor data = values_of(world.rank(), count, dtype);
          world.all_reduce(data, op);
          EXPECT_TRUE(identical(data, reduced(op, count, dtype)));

          const sg::Tensor part = sg::empty({count}, {.dtype = dtype});
          world.reduce_scatter(part, values_of(world.rank(), count * ranks, dtype), op);
          EXPECT_TRUE(identical(
              part, reduced(op, count * ranks, dtype).view({ranks, count})[world.rank()]));
        }
      }
    }
  });
}

TEST(Collectives, GatherAndBroadcastEveryDtype) {
  on_ranks(ranks, [](ProcessGroup& world) {
    for (const sg::DType dtype : dtypes) {
      const sg::Tensor whole = sg::empty({ranks, 5}, {.dtype = dtype});
      world.all_gather(whole, values_of(world.rank(), 5, dtype));
      EXPECT_TRUE(identical(whole, all_values(5, dtype)));
      for (int source = 0; source < ranks; ++source) {
        const sg::Tensor data = values_of(world.rank(), 5, dtype);
        world.broadcast(data, source);
        EXPECT_TRUE(identical(data, values_of(source, 5, dtype)));
      }
    }
  });
}

TEST(Collectives, AllToAllTransposesTheRanksParts) {
  on_ranks(ranks, [](ProcessGroup& world) {
    for (const sg::DType dtype : dtypes) {
      for (const std::int64_t count : {0, 5}) {
        const sg::Tensor received = sg::empty({ranks, count}, {.dtype = dtype});
        world.all_to_all(received, values_of(world.rank(), ranks * count, dtype));
        EXPECT_TRUE(identical(
            received,
            all_values(ranks * count, dtype).view({ranks, ranks, count}).select(1, world.rank())));
      }
    }
    const sg::Tensor six = sg::ones({6});
    EXPECT_TRUE(fails_with([&] { world.all_to_all(six, six); }, {"overlap"}));
    EXPECT_TRUE(
        fails_with([&] { world.all_to_all(sg::ones({4}), sg::ones({4})); }, {"3 ranks", "[4]"}));
  });
}

TEST(Collectives, GatherAndExchangeUnequalLengths) {
  on_ranks(ranks, [](ProcessGroup& world) {
    for (const sg::DType dtype : dtypes) {
      const auto rows = [&](int from, std::int64_t count) {
        return values_of(from, 2 * count, dtype).view({2, count}).transpose(0, 1);
      };
      EXPECT_TRUE(
          identical(world.all_gather(rows(world.rank(), std::array{4, 0, 1}.at(world.rank()))),
                    sg::cat({rows(0, 4), rows(2, 1)})));
      EXPECT_EQ(world.all_gather(rows(0, 0)).shape(), (sg::Shape{0, 2}));

      // Rank 0 sends nothing, and each of the others more to a higher rank.
      const int own = world.rank();
      const auto received =
          world.all_to_all({rows(own, own), rows(own, 2L * own), rows(own, 3L * own)});
      for (int from = 0; from < ranks; ++from)
        EXPECT_TRUE(identical(received.at(from), rows(from, (own + 1L) * from)));
    }
    EXPECT_TRUE(identical(world.all_gather(sg::tensor(world.rank())), sg::arange(ranks)));
    EXPECT_TRUE(
        fails_with([&] { std::ignore = world.all_to_all({sg::ones({1})}); }, {"3 ranks, got 1"}));
    const ProcessGroup alone = world.split(world.rank());
    EXPECT_TRUE(identical(alone.all_to_all({sg::arange(3)})[0], alone.all_gather(sg::arange(3))));
  });
}

TEST(Collectives, WorkInPlace) {
  on_ranks(ranks, [](ProcessGroup& world) {
    const sg::Tensor whole = values_of(world.rank(), ranks * 7, sg::float32).view({ranks, 7});
    world.reduce_scatter(whole[world.rank()], whole);
    world.all_gather(whole, whole[world.rank()]);
    EXPECT_TRUE(identical(whole.flatten(), reduced(ReduceOp::sum, ranks * 7, sg::float32)));
  });
}

TEST(Collectives, ALargeReductionSendsTwiceTheOthersShareAndOverlaps) {
  on_ranks(ranks, [](ProcessGroup& world) {
    constexpr std::int64_t count = ranks * 500'000;  // more than one round
    const sg::Tensor data = values_of(world.rank(), count, sg::float32);
    sg::dist::Work work = world.all_reduce_async(data);
    while (!work.is_completed()) std::this_thread::yield();  // it needs no help from this thread
    work.wait();
    EXPECT_TRUE(identical(data, all_values(count, sg::float32).sum(0)));
    EXPECT_EQ(world.stats().bytes_sent, 2 * (ranks - 1) * count / ranks * 4);
    EXPECT_EQ(world.stats().all_reduces, 1);
  });
}

TEST(Collectives, TheRingGivesTheSameResultsAndTraffic) {
  on_ranks(ranks, [](ProcessGroup& world) {
    world.configure({.all_reduce = sg::dist::AllReduceAlgorithm::ring});
    const sg::Tensor even = values_of(world.rank(), 300, sg::float32);
    world.all_reduce(even);
    EXPECT_EQ(world.stats().bytes_sent, 2 * (ranks - 1) * 300 * 4 / ranks);
    for (const sg::DType dtype : dtypes) {
      for (const ReduceOp op : {ReduceOp::sum, ReduceOp::avg, ReduceOp::min, ReduceOp::max}) {
        for (const std::int64_t count : {0, 1, 4, 101}) {
          const sg::Tensor data = values_of(world.rank(), count, dtype);
          world.all_reduce(data, op);
          EXPECT_TRUE(identical(data, reduced(op, count, dtype)));
        }
      }
    }
  });
}

TEST(Collectives, ReduceBoolsAndRoundIntegerAverages) {
  on_ranks(ranks, [](ProcessGroup& world) {
    const auto result = [&](const sg::Tensor& own, ReduceOp op) {
      world.all_reduce(own, op);
      return own;
    };
    const auto flags = [&] { return sg::tensor({true, world.rank() == 1, false}); };
    EXPECT_TRUE(identical(result(flags(), ReduceOp::sum), sg::tensor({true, true, false})));
    EXPECT_TRUE(identical(result(flags(), ReduceOp::avg), sg::tensor({true, false, false})));
    EXPECT_EQ(result(sg::tensor(world.rank() == 0 ? -5 : 0), ReduceOp::avg).item(), -1);
  });
}

TEST(Collectives, SendsArriveInOrderAndHoldNothingUp) {
  on_ranks(ranks, [](ProcessGroup& world) {
    const int next = (world.rank() + 1) % ranks;
    const int previous = (world.rank() + ranks - 1) % ranks;
    std::vector<sg::dist::Work> sends;
    for (const sg::DType dtype : dtypes) {
      for (const int peer : {next, previous})
        sends.push_back(world.send_async(values_of(world.rank(), 5 + peer, dtype), peer));
    }
    world.barrier();
    EXPECT_FALSE(sends.back().is_completed()) << "nobody has received yet";
    world.barrier();
    for (const int peer : {next, previous}) {
      for (const sg::DType dtype : dtypes) {
        const sg::Tensor data = sg::empty({5 + world.rank()}, {.dtype = dtype});
        world.recv(data, peer);
        EXPECT_TRUE(identical(data, values_of(peer, 5 + world.rank(), dtype)));
      }
    }
    for (sg::dist::Work& send : sends) send.wait();
    EXPECT_EQ(world.stats().sends, 2 * dtypes.size());
    EXPECT_EQ(world.stats().bytes_sent, (10 + next + previous) * (1 + 4 + 8 + 2 + 2 + 4 + 8));
  });
}

TEST(Collectives, SubGroupsRunOnTheirOwn) {
  on_ranks(ranks, [](ProcessGroup& world) {
    const ProcessGroup reversed = world.split(world.rank() % 2, -world.rank());
    EXPECT_EQ(reversed.size(), world.rank() == 1 ? 1 : 2);
    EXPECT_EQ(reversed.rank(), world.rank() == 0 ? 1 : 0);
    const ProcessGroup nested = world.rank() == 1 ? reversed : reversed.split(0);
    const ProcessGroup low = world.split(world.rank() / 2);

    // Rank 0 starts its two groups' collectives in the opposite order to finishing them.
    const sg::Tensor members = sg::empty({nested.size()}, {.dtype = sg::int64});
    sg::dist::Work gathering = nested.all_gather_async(members, sg::tensor(world.rank()));
    const sg::Tensor sum = sg::tensor(world.rank() + 1);
    low.all_reduce(sum);
    gathering.wait();
    EXPECT_EQ(sum.item(), 3);
    EXPECT_TRUE(
        identical(members, world.rank() == 1 ? sg::tensor({1}).view({1}) : sg::tensor({2, 0})));
    EXPECT_EQ(low.stats().all_gathers, 0);
    EXPECT_EQ(world.stats().all_gathers, 1);
  });
}

TEST(Collectives, ASimulatedLinkTakesAtLeastItsTime) {
  on_ranks(ranks, [](ProcessGroup& world) {
    world.configure(
        {.simulated_link = sg::dist::Link{.latency_seconds = 0.02, .bytes_per_second = 20'000}});
    const sg::Tensor data = values_of(world.rank(), 150, sg::float32);
    const auto started = std::chrono::steady_clock::now();
    world.all_reduce(data);  // two rounds of 400 bytes
    EXPECT_GE(std::chrono::steady_clock::now() - started, std::chrono::milliseconds(80));
    EXPECT_TRUE(identical(data, reduced(ReduceOp::sum, 150, sg::float32)));
  });
}

TEST(HugeCollectives, DISABLED_TakeMoreElementsThanAnIntCounts) {
  on_ranks(2, [](ProcessGroup& world) {
    constexpr std::int64_t count = (std::int64_t{1} << 31) + 10;
    const sg::Tensor data = sg::full({count}, world.rank() + 1, {.dtype = sg::uint8});
    data[-1].fill_(10 * world.rank());
    world.all_reduce(data);
    const auto probe = [&] {
      return sg::stack({data[0], data[count / 2], data[-2], data[-1]}).to_vector<std::int64_t>();
    };
    EXPECT_THAT(probe(), testing::ElementsAre(3, 3, 3, 10));
    if (world.rank() == 0) data.slice(0, -2).fill_(7);
    world.broadcast(data, 0);
    EXPECT_THAT(probe(), testing::ElementsAre(3, 3, 7, 7));
  });
}

void expect_to_pass(const Words& command) {
  const Outcome outcome = run(command);
  EXPECT_EQ(outcome.status, 0) << outcome.out << outcome.err;
  EXPECT_THAT(outcome.out, testing::HasSubstr("       OK ]"));
}

TEST(Conformance, UnderMpi) {
  if (!have_mpi()) GTEST_SKIP() << "this build has no MPI";
  expect_to_pass(mpirun(ranks) + these_tests("Collectives.*"));
}

TEST(Conformance, UnderGloo) {
  if (!have_gloo()) GTEST_SKIP() << "this build has no Gloo, or no launcher";
  expect_to_pass(launcher(ranks) + these_tests("Collectives.*"));
}

TEST(Conformance, OfHugeTensors) {
  if (std::getenv("SHARDGRAD_HUGE_TESTS") == nullptr)
    GTEST_SKIP() << "it takes 5 GB; set SHARDGRAD_HUGE_TESTS=1";
  const Words huge = these_tests("HugeCollectives.*");
  expect_to_pass(huge);
  if (have_mpi()) expect_to_pass(mpirun(2) + huge);
  if (have_gloo()) expect_to_pass(launcher(2) + huge);
}

TEST(HalfPrecisionCollectives, SumInFloat32) {
  on_ranks(4, [](ProcessGroup& world) {
    const sg::Tensor large = sg::full({1}, 30000, {.dtype = sg::float16});
    world.all_reduce(large, ReduceOp::avg);
    EXPECT_EQ(large.item(), 30000);
  });
  on_ranks(5, [](ProcessGroup& world) {
    const sg::Tensor uneven = sg::full({1}, world.rank() == 0 ? 256 : 1, {.dtype = sg::bfloat16});
    world.all_reduce(uneven);
    EXPECT_EQ(uneven.item(), 260);
  });
}

TEST(CollectiveArguments, AreChecked) {
  on_ranks(2, [](ProcessGroup& world) {
    const sg::Tensor whole = sg::zeros({2, 3});
    EXPECT_TRUE(
        fails_with([&] { world.all_reduce(whole.transpose(0, 1)); }, {"all_reduce", "contiguous"}));
    EXPECT_TRUE(fails_with([&] { world.all_gather(whole, sg::zeros({2})); },
                           {"[2, 3] is not 2 times", "[2]"}));
    EXPECT_TRUE(fails_with([&] { world.all_gather(whole, whole[1 - world.rank()]); }, {"overlap"}));
    EXPECT_TRUE(fails_with([&] { world.reduce_scatter(whole[0].to(sg::int32), whole); },
                           {"dtypes differ"}));
    EXPECT_TRUE(fails_with([&] { world.broadcast(whole, 2); }, {"no rank 2"}));
    EXPECT_TRUE(fails_with([&] { world.send(whole, world.rank()); }, {"send", "another rank"}));
  });
}

}  // namespace
