#include "support/checks.h"

namespace {

using testing::HasSubstr;
using testing::Optional;

TEST(JsonFault, EachLimitAllowsWhatItSaysAndNoMore) {
  const char* text = R"({"a": [[1, 2]], "b": {"a": null}, "b": ""})";
  EXPECT_EQ(sg::find_json_fault(text, {.depth = 3, .values = 8}), std::nullopt);
  EXPECT_EQ(sg::find_json_fault(text, {.depth = 2}), "is nested too deeply");
  EXPECT_EQ(sg::find_json_fault(text, {.values = 7}), "has more than 7 values");
  EXPECT_EQ(sg::find_json_fault(text, {.unique_keys = true}), "has the duplicate key 'b'");
}

TEST(JsonFault, SaysWhereTheSyntaxIsWrong) {
  EXPECT_THAT(sg::find_json_fault("{\n\"a\": 1,}", {}),
              Optional(AllOf(HasSubstr("not valid JSON at byte 10"), HasSubstr("line 2"))));
  EXPECT_THAT(sg::find_json_fault("[1e999]", {}), Optional(HasSubstr("overflow")));
  EXPECT_THAT(sg::find_json_fault("", {}), Optional(HasSubstr("not valid JSON")));
}

}  // namespace
