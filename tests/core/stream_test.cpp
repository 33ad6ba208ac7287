#include "shardgrad/core/stream.h"

#include <gmock/gmock.h>

#include <numeric>

#include "shardgrad/core/error.h"
#include "shardgrad/core/rank.h"
#include "shardgrad/core/scoped.h"

namespace {

using shardgrad::Error;
using shardgrad::detail::Event;
using shardgrad::detail::Stream;
using testing::StrEq;
using testing::ThrowsMessage;

TEST(Stream, RunsTasksInOrderAndFinishesThemBeforeItGoes) {
  std::vector<int> order;
  {
    Stream stream;
    for (int i = 0; i < 200; ++i) stream.submit([&order, i] { order.push_back(i); });
  }
  std::vector<int> expected(200);
  std::iota(expected.begin(), expected.end(), 0);
  EXPECT_EQ(order, expected);
}

TEST(Stream, AnEventIsReachedOnceItsTaskHasRunAndLetGo) {
  std::promise<void> gate;
  const auto captured = std::make_shared<int>(0);
  Stream stream;
  stream.submit([&] { gate.get_future().wait(); });
  const Event event = stream.submit([captured] { *captured = 1; });
  EXPECT_FALSE(event.reached());
  gate.set_value();
  event.wait();
  EXPECT_TRUE(event.reached());
  EXPECT_EQ(*captured, 1);
  EXPECT_EQ(captured.use_count(), 1);
}

TEST(Stream, AnEventThatWasNeverRecordedIsReached) {
  Event().wait();
  EXPECT_TRUE(Event().reached());
}

TEST(Stream, AnErrorSticksAndDropsLaterTasks) {
  bool ran = false;
  Stream stream;
  const Event before = stream.submit([] {});
  const Event failed = stream.submit([] { throw Error("link down"); });
  const Event after = stream.submit([&] { ran = true; });
  for (const Event& event : {after, failed, after})
    EXPECT_THAT([&] { event.wait(); }, ThrowsMessage<Error>(StrEq("link down")));
  EXPECT_NO_THROW(before.wait());
  EXPECT_FALSE(ran);
}

TEST(Stream, ErrorsNameTheRankThatOwnsIt) {
  const shardgrad::detail::Scoped identity(shardgrad::detail::this_rank(), {2, 4});
  Stream stream;
  const Event failed = stream.submit([] { throw Error("link down"); });
  EXPECT_THAT([&] { failed.wait(); }, ThrowsMessage<Error>(StrEq("link down (rank 2)")));
}

}  // namespace
