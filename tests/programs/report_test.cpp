#include <thread>

#include "distributed/models.h"
#include "support/gpt_runs.h"

namespace {

using namespace support;
using testing::HasSubstr;
using testing::Not;

constexpr const char* markup = "<img src=x onerror=\"document.write('ran')\">";

/// Under a launcher, it joins that job.
void trace_a_late_rank(const std::filesystem::path& path, int late_rank) {
  on_ranks(4, [&](sg::dist::ProcessGroup& world) {
    const sg::dist::DDP model(make_stack(2, 8), world);
    sg::dist::Trace trace(world, {.title = markup});
    for (int step = 1; step <= 5; ++step) {
      if (world.rank() == late_rank || late_rank < 0)
        std::this_thread::sleep_for(std::chrono::milliseconds(50));
      sg::autograd::Op op(markup, {});
      const sg::Tensor x = op.finish(input_of(0, 8), [](sg::autograd::Backward&) {});
      model(x).sum().backward();
      world.all_reduce_async(sg::ones({1}), sg::dist::ReduceOp::sum, markup).wait();
      trace.end_step(step, 1.0 / step);
    }
    trace.save(path);
  });
}

TEST(LateRank, DISABLED_IsTraced) { EXPECT_NO_THROW(trace_a_late_rank(std::getenv("TRACE"), 2)); }

class Report : public testing::Test {
 protected:
  std::string report(const Words& traces) {
    const Outcome outcome =
        run(program("shardgrad") + Words{"report"} + traces + Words{"-o", page});
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return read_file(page);
  }

  TemporaryFolder folder;
  std::string trace = folder / "trace.json";
  std::string page = folder / "page.html";
};

TEST_F(Report, BlamesTheRankThatIsLateAndOnlyThen) {
  trace_a_late_rank(trace, 2);
  EXPECT_THAT(report({trace}), HasSubstr("Rank 2 holds the others up"));
  trace_a_late_rank(trace, -1);
  EXPECT_THAT(report({trace}), HasSubstr("No rank holds the others up"));
}

TEST_F(Report, BlamesItUnderMpi) {
  if (!have_mpi()) GTEST_SKIP() << "this build has no MPI";
  ASSERT_EQ(run(Words{"env", "TRACE=" + trace} + mpirun(4) + these_tests("LateRank.*")).status, 0);
  EXPECT_THAT(report({trace}), HasSubstr("Rank 2 holds the others up"));
}

TEST_F(Report, ComparesRunsWithoutAnythingFromElsewhere) {
  for (const std::string strategy : {"ddp", "fsdp"})
    train(small_model() +
          Words{"--ranks", "2", "--strategy", strategy, "--trace", folder / strategy});
  const std::string html = report({folder / "ddp", folder / "fsdp"});
  for (const char* part :
       {"ddp on 2 ranks", "fsdp on 2 ranks", "<rect class=\"all_reduce\"",
        "<rect class=\"all_gather\"", "<rect class=\"reduce_scatter\"", "<path class=\"gathered\"",
        "<polyline class=\"run1\"", "<td>linear (backward)</td>"})
    EXPECT_THAT(html, HasSubstr(part));
  EXPECT_THAT(html, Not(testing::ContainsRegex("src=|href=|url\\(|<script|[\" ,]-?(nan|inf)")));
}

TEST_F(Report, KeepsNamesAsTextInABrowser) {
  trace_a_late_rank(trace, 0);
  EXPECT_THAT(report({trace}), Not(HasSubstr("<img")));
  if (run({"sh", "-c", "command -v chromium"}).status != 0)
    GTEST_SKIP() << "Chromium is not installed";
  const Outcome shown =
      run(words_of("chromium --headless --no-sandbox --disable-gpu --disable-background-networking "
                   "--dump-dom") +
          Words{"--host-resolver-rules=MAP * ~NOTFOUND",
                "--user-data-dir=" + (folder / "profile").string(), "file://" + page});
  EXPECT_THAT(shown.out, testing::AllOf(HasSubstr("<td>&lt;img src=x"), HasSubstr("</svg>"),
                                        Not(HasSubstr("<img"))));
}

TEST_F(Report, RefusesATraceWithoutAWholeStep) {
  on_ranks(1, [&](sg::dist::ProcessGroup& world) {
    sg::dist::Trace cut_short(world, {.max_spans = 2});
    for (int i = 0; i < 5; ++i) const sg::TraceScope span("work");
    cut_short.end_step(1, 0);
    cut_short.save(trace);
  });
  expect_one_error(program("shardgrad") + Words{"report", trace, "-o", page}, "no whole step");
}

TEST_F(Report, DoesNotPassOffDataParallelAsSendingNothing) {
  train(small_model() + words_of("--ranks 2 --strategy dp --trace") + Words{trace});
  EXPECT_THAT(report({trace}), HasSubstr("<td>not counted</td>"));
}

TEST_F(Report, RefusesWhatIsNotATrace) {
  const Words command = program("shardgrad") + Words{"report", trace, "-o", page};
  expect_one_error(command, "No such file");
  for (const char* text :
       {"{\"traceEvents\": [", "{}",
        R"({"otherData": {"format": "shardgrad trace", "version": 1}, "traceEvents": [1]})"}) {
    write_file(trace, text);
    expect_one_error(command, "trace.json is not");
  }
  expect_one_error(program("shardgrad") + Words{"report", trace, "-o", trace},
                   "would replace the trace");
}

}  // namespace
