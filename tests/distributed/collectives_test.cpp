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

TEST(Collectives, PassUnderMpi) {
  if (!have_mpi()) GTEST_SKIP() << "this build has no MPI";
  const Outcome outcome =
      run(mpirun(ranks) + Words{std::filesystem::read_symlink("/proc/self/exe"), "--gtest_color=no",
                                "--gtest_filter=Collectives.*:-*UnderMpi"});
  EXPECT_EQ(outcome.status, 0) << outcome.out << outcome.err;
  EXPECT_THAT(outcome.out, testing::HasSubstr("OK ] Collectives.WorkInPlace"));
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
  });
}

}  // namespace
