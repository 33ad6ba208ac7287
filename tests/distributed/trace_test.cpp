#include <nlohmann/json.hpp>
#include <set>

#include "distributed/models.h"

namespace {

using namespace support;
using nlohmann::json;
using sg::dist::ProcessGroup;

constexpr const char* awkward = "a \"name\" \\ </script>\n\xFF";

json traced(int steps, const sg::dist::TraceOptions& options, std::int64_t* bytes_sent = nullptr) {
  const TemporaryFolder folder;
  on_ranks(2, [&](ProcessGroup& world) {
    const sg::dist::FSDP model(make_stack(2, 8), world);
    sg::optim::Adam optimizer(model.parameters());
    sg::dist::Trace trace(world, options);
    EXPECT_TRUE(fails_with([&] { sg::dist::Trace again(world); }, {"already"}));
    const std::int64_t before = world.stats().bytes_sent;
    for (int step = 1; step <= steps; ++step) {
      if (step <= 3) {
        const sg::TraceScope scope(awkward);
        model(input_of(0, 8)).sum().backward();
        optimizer.step();
      }
      trace.end_step(step, 1.0 / step);
    }
    world.barrier();
    if (world.rank() == 1 && bytes_sent != nullptr) *bytes_sent = world.stats().bytes_sent - before;
    trace.save(folder / "trace.json");
  });
  return json::parse(read_file(folder / "trace.json"))["traceEvents"];
}

TEST(Trace, HasEveryKindOfSpanWithTheBytesAndTheMemory) {
  std::int64_t bytes_sent = 0;
  std::map<std::string, std::multiset<std::string>> names;
  std::int64_t bytes_traced = 0;
  std::int64_t most_gathered = 0;
  json last_memory;
  for (const json& event : traced(1, {}, &bytes_sent)) {
    if (event["pid"] != 1) continue;
    names[event.value("cat", "")].insert(event["name"].get<std::string>());
    if (event.value("cat", "") == "communication")
      bytes_traced += event["args"]["bytes"].get<std::int64_t>();
    if (event["ph"] != "C") continue;
    last_memory = event["args"];
    most_gathered = std::max(most_gathered, last_memory["gathered"].get<std::int64_t>());
  }
  EXPECT_EQ(names["op"].count("linear"), 2);
  EXPECT_EQ(names["backward"].count("linear"), 2);
  EXPECT_EQ(names["module"].count("blocks.1.layer"), 1);
  EXPECT_EQ(names["hook"].count("forward pre-hook"), 3);
  EXPECT_EQ(names["communication"].count("all_gather"), 5);
  EXPECT_EQ(names["communication"].count("reduce_scatter"), 3);
  EXPECT_THAT(names["user"],
              testing::ElementsAre(testing::StartsWith("a \"name\" \\ </script>\n")));
  EXPECT_EQ(bytes_traced, bytes_sent);
  EXPECT_GT(most_gathered, 4 * 72);
  EXPECT_EQ(last_memory["gathered"], 0);
  EXPECT_EQ(last_memory["optimizer"], 2 * 4 * 2 * (72 - 40));  // the second shard of each block
}

TEST(Trace, PutsAllRanksOnOneClock) {
  std::map<std::int64_t, std::vector<std::pair<double, double>>> by_number;
  for (const json& event : traced(3, {})) {
    if (event.value("cat", "") == "communication")
      by_number[event["args"]["number"]].emplace_back(
          event["ts"], event["ts"].get<double>() + event["dur"].get<double>());
  }
  EXPECT_GT(by_number.size(), 20);
  for (const auto& [number, spans] : by_number) {
    if (spans.size() < 2) continue;  // the last may end after the trace does
    EXPECT_LT(std::max(spans[0].first, spans[1].first), std::min(spans[0].second, spans[1].second))
        << "collective " << number << " ended before all had come";
  }
}

TEST(Trace, IsBoundedOnALongRun) {
  std::int64_t last_step = 0;
  const json events = traced(20'000, {.max_spans = 50});
  for (const json& event : events) {
    if (event["name"] == "step") last_step = event["args"]["step"];
  }
  EXPECT_LT(events.size(), 2 * (4096 + 2 * 50 + 5));
  EXPECT_GT(last_step, 19'990);
}

TEST(Dot, ShowsShapesAndSavedBytesAndKeepsNamesAsText) {
  const sg::Tensor x = sg::ones({2, 3}, {.requires_grad = true});
  EXPECT_EQ(sg::autograd::to_dot({sg::tanh(x) + x}, {{"\"]; \\ &\n", x}}), R"(digraph autograd {
  n0 [shape=box, label="add\nfloat32 [2, 3]"];
  n1 -> n0;
  n2 -> n0;
  n1 [shape=box, label="tanh\nfloat32 [2, 3]\nsaves 24 bytes"];
  n2 -> n1;
  n2 [shape=ellipse, label="\"]; \\ &amp; \nfloat32 [2, 3]"];
}
)");
}

}  // namespace
