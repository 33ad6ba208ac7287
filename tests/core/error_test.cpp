#include <gmock/gmock.h>

#include "shardgrad/core/allocator.h"
#include "shardgrad/core/check.h"
#include "shardgrad/core/rank.h"
#include "shardgrad/core/scoped.h"

namespace {

using shardgrad::Device;
using shardgrad::Error;
using testing::HasSubstr;
using testing::StrEq;
using testing::ThrowsMessage;

TEST(Error, ShowsShapesDtypesAndDevices) {
  const auto refuse = [] {
    shardgrad::detail::check(false, "op: got {} {} on {}", shardgrad::bfloat16,
                             shardgrad::Shape{32, 784}, Device::parse("cuda:1"));
  };
  EXPECT_THAT(refuse, ThrowsMessage<Error>(StrEq("op: got bfloat16 [32, 784] on cuda:1")));
}

TEST(Error, NamesTheRankOnlyInAJobOfSeveral) {
  EXPECT_STREQ(Error("op: wrong").what(), "op: wrong");
  const shardgrad::detail::Scoped identity(shardgrad::detail::this_rank(), {0, 2});
  EXPECT_STREQ(Error("op: wrong").what(), "op: wrong (rank 0)");
}

TEST(Error, QuotesADeviceThatCannotBeParsed) {
  for (const std::string text : {"", "gpu", "cpu:", "cpu:-1", "cuda:1x", "cuda:99999999999"})
    EXPECT_THAT([&] { Device::parse(text); }, ThrowsMessage<Error>(HasSubstr("'" + text + "'")));
}

TEST(Error, RefusesADeviceWithoutABackEnd) {
  EXPECT_THAT([] { shardgrad::memory_stats(Device::parse("cuda:99")); },
              ThrowsMessage<Error>(HasSubstr("cuda:99")));
}

}  // namespace
