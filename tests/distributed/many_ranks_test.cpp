// Groups of more than three ranks agree, and reduce small tensors, in rounds.

#include <future>
#include <iostream>

#include "distributed/counted_job.h"
#include "support/process.h"

namespace {

using namespace support;
using namespace std::chrono_literals;
using sg::dist::ProcessGroup;
using testing::AllOf;
using testing::Each;
using testing::HasSubstr;

int messages_for_a_small_all_reduce(int ranks) {
  std::vector<int> sent(ranks);
  const auto job = [&](ProcessGroup& world, const CountingTransport& transport) {
    const sg::Tensor values = sg::ones({64});
    world.all_reduce(values);
    sent[world.rank()] = transport.sent;
    EXPECT_EQ(values[63].item(), ranks);
  };
  EXPECT_THAT(errors_of_counted_job(ranks, job), Each(""));
  std::cout << ranks << " ranks: " << std::ranges::max(sent) << " messages a rank\n";
  return std::ranges::max(sent);
}

TEST(Messages, OfASmallAllReduceGrowWithTheLogarithmOfTheRanks) {
  EXPECT_EQ(messages_for_a_small_all_reduce(4), 2 * 2);
  EXPECT_EQ(messages_for_a_small_all_reduce(32), 2 * 5);
}

/// Their sizes differ so much that any other order of adding rounds differently.
std::vector<float> terms_of(int rank, int count) {
  std::vector<float> terms(count);
  for (int i = 0; i < count; ++i)
    terms[i] = std::ldexp(std::sin(static_cast<float>(7 * i + rank)), (5 * rank + i) % 23);
  return terms;
}

TEST(ManyRanks, AddInRankOrderWhateverTheSize) {
  for (const int ranks : {4, 5, 7}) {
    on_ranks(ranks, [](ProcessGroup& world) {
      for (const int part : {1, 30, 2000}) {
        const int count = part * world.size();
        std::vector<float> sums = terms_of(0, count);
        std::vector<sg::Tensor> all{sg::from_data(sums)};
        for (int rank = 1; rank < world.size(); ++rank) {
          std::ranges::transform(sums, terms_of(rank, count), sums.begin(), std::plus());
          all.push_back(sg::from_data(terms_of(rank, count)));
        }
        const sg::Tensor expected = sg::from_data(sums).view({world.size(), part});
        const auto own = [&] { return all[world.rank()].clone().view({world.size(), part}); };

        const sg::Tensor whole = own();
        world.all_reduce(whole);
        EXPECT_TRUE(identical(whole, expected));
        const sg::Tensor in_place = own();
        world.reduce_scatter(in_place[world.rank()], in_place);
        EXPECT_TRUE(identical(in_place[world.rank()], expected[world.rank()]));
        world.all_gather(in_place, in_place[world.rank()]);
        EXPECT_TRUE(identical(in_place, expected));
      }
    });
  }
}

// After an eighth of the timeout, the ranks that wait announce themselves to all.
TEST(ManyRanks, GoOnAfterLongWaits) {
  const auto job = [](ProcessGroup& world) {
    for (const int slow : {1, 3, -1, -1, 0}) {
      if (world.rank() == slow) std::this_thread::sleep_for(700ms);
      const sg::Tensor sum = sg::tensor(slow);
      world.all_reduce(sum);
      EXPECT_EQ(sum.item(), slow * world.size());
    }
  };
  on_ranks(5, job, 4);
}

TEST(ManyProcesses, DoTheSame) {
  for (const Words& start :
       {have_mpi() ? mpirun(5) : Words{}, have_gloo() ? launcher(5) : Words{}}) {
    if (start.empty()) continue;
    const Outcome outcome = run(start + these_tests("ManyRanks.*"));
    EXPECT_EQ(outcome.status, 0) << outcome.out << outcome.err;
  }
}

TEST(ManyFaults, AllRanksLearnWhoDisagrees) {
  const auto job = [](ProcessGroup& world, const CountingTransport& /*transport*/) {
    world.all_reduce(sg::ones({world.rank() == 5 ? 3 : 2}));
  };
  EXPECT_THAT(errors_of_counted_job(7, job),
              Each(AllOf(HasSubstr("ranks 0, 1, 2, 3, 4, 6: collective 1, all_reduce (sum) of 2"),
                         HasSubstr("rank 5: collective 1, all_reduce (sum) of 3"))));
}

TEST(ManyFaults, OnlyTheAbsentRankIsBlamedThoughAnotherCameLate) {
  std::promise<void> reported;
  const auto job = [&](ProcessGroup& world) {
    if (world.rank() == 4) std::this_thread::sleep_for(500ms);
    world.barrier();  // which leaves announcements behind
    if (world.rank() == 2) return reported.get_future().wait();
    // In the first round, rank 3 hears only from the absent one.
    if (world.rank() == 3) std::this_thread::sleep_for(1s);
    if (world.rank() != 0) return world.barrier();
    EXPECT_TRUE(
        fails_with([&] { world.barrier(); }, {"rank 2 did not reach a collective within 3 s",
                                              "ranks 0, 1, 3, 4, 5, 6: collective 2, barrier"}));
    reported.set_value();
  };
  EXPECT_THROW(on_ranks(7, job, 3), sg::Error);
}

TEST(ManyFaults, ARankThatLeavesIsNamedAtOnce) {
  const auto job = [](ProcessGroup& world) {
    for (int step = 0; step < (world.rank() == 4 ? 3 : 5); ++step) world.barrier();
  };
  EXPECT_TRUE(fails_with([&] { on_ranks(6, job, 1000); },
                         {"rank 4: left", "ranks 0, 1, 2, 3, 5: collective 4"}));
}

}  // namespace
