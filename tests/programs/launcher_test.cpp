#include <csignal>

#include "support/gpt_runs.h"

namespace {

using namespace support;
using testing::HasSubstr;

Words shell(const std::string& script) { return {"sh", "-c", script}; }

TEST(Launcher, SetsTorchrunsEnvironmentAndLabelsOutput) {
  const Outcome outcome =
      run(Words{"env", "-u", "OMP_NUM_THREADS"} + launcher(1) +
          words_of("--nproc-per-node 2 --nnodes=3 --node-rank 1 --master_port 1234 --label") +
          shell("printf '%s ' $RANK $LOCAL_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE $MASTER_ADDR "
                "$MASTER_PORT \"$0\" $((OMP_NUM_THREADS > 0)); echo bad >&2") +
          Words{"--help"});
  EXPECT_EQ(outcome.status, 0);
  EXPECT_THAT(outcome.out, HasSubstr("[rank 2] 2 0 6 2 127.0.0.1 1234 --help 1 \n"));
  EXPECT_THAT(outcome.out, HasSubstr("[rank 3] 3 1 6 2 127.0.0.1 1234 --help 1 \n"));
  EXPECT_THAT(outcome.err, HasSubstr("[rank 3] bad\n"));
}

TEST(Launcher, EndsTheOthersAndGivesUpAfterItsRestarts) {
  const Outcome outcome =
      run(launcher(2) + Words{"--max_restarts=2"} +
          shell("[ $RANK = 1 ] && exit $((5 + TORCHELASTIC_RESTART_COUNT)); sleep 1000"));
  EXPECT_EQ(outcome.status, 7);
  EXPECT_THAT(outcome.err,
              testing::ContainsRegex("rank 1 \\(process [0-9]+\\) exited with status 5"));
}

TEST(Launcher, LeavesNoGrandchildEvenIfItIsKilled) {
  Process job(launcher(1) + shell("trap '' TERM HUP; sleep 1000 & echo $!; wait"));
  ASSERT_TRUE(eventually([&] { return job.out().ends_with('\n'); }));
  const pid_t grandchild = std::stoi(job.out());
  EXPECT_TRUE(is_running(grandchild));
  kill(job.id(), SIGKILL);
  EXPECT_TRUE(eventually([&] { return !is_running(grandchild); }));
}

TEST(Launcher, RefusesBadArguments) {
  expect_one_error(launcher(2) + Words{"no-such-program"},
                   "cannot start no-such-program: No such file");
  expect_one_error(launcher(0) + Words{"true"}, "--nproc_per_node");
  expect_one_error(launcher(1) + words_of("--node_rank 1 true"),
                   "--node_rank 1 is not below --nnodes 1");
  expect_one_error(launcher(1), "program");
  expect_one_error(words_of("env RANK=2 WORLD_SIZE=2") + small_model(),
                   "RANK is 2, but WORLD_SIZE is 2");
}

TEST(Launcher, RaisesTheLimitOnOpenFilesOrNamesIt) {
  if (!have_gloo()) GTEST_SKIP() << "this build has no Gloo";
  const auto under = [](const std::string& limit) {
    return shell("ulimit " + limit + " && exec \"$@\"") + Words{"sh"};
  };
  const Words trainer = small_model() + words_of("--steps 2 --val-fraction 0.03 --timeout 60");
  expect_same_run(train(launcher(8) + under("-Sn 16") + trainer), train(trainer), 1e-4);
  EXPECT_EQ(run(under("-Sn 16") + launcher(8) + Words{"--label", "true"}).status, 0);
  EXPECT_THAT(run(under("-n 24") + launcher(8) + trainer).err,
              HasSubstr("8 ranks need 32 open files, but the hard limit is 24"));
}

TEST(StopStatus, TellsAStoppedRunFromAFinishedOne) {
  const TemporaryFolder folder;
  const Words trainer =
      small_model() + words_of("--ranks 2 --stop-status 75 --save") + Words{folder / "run"};
  EXPECT_EQ(run(trainer).status, 0);
  EXPECT_EQ(run(trainer + words_of("--steps 100000000 --time-limit 0.01")).status, 75);
  EXPECT_EQ(run(trainer + words_of("--steps 100000000 --time-limit 0.01 --trace /dev/full")).status,
            1);
}

TEST(Info, DescribesTheBuildAndTestsAJob) {
  const Words info = program("shardgrad") + Words{"info"};
  EXPECT_THAT(run(info).out, testing::AllOf(HasSubstr("shardgrad " SHARDGRAD_VERSION),
                                            HasSubstr("vector ISA: " + sg::cpu_capability())));
  if (!have_gloo()) GTEST_SKIP() << "this build has no Gloo";
  EXPECT_THAT(run(launcher(2) + info).out,
              testing::ContainsRegex("rank 1, local rank 1, world size 2.* over gloo ok"));
}

TEST(Torchrun, StartsATrainerThatMatchesPyTorch) {
  const char* torchrun = std::getenv("SHARDGRAD_TORCHRUN");
  if (torchrun == nullptr) GTEST_SKIP() << "set SHARDGRAD_TORCHRUN to PyTorch's torchrun";
  const Words start{"env",
                    "GLOO_SOCKET_IFNAME=lo",
                    torchrun,
                    "--no-python",
                    "--nproc-per-node=3",
                    "--master-addr=127.0.0.1",
                    "--master-port=" + std::to_string(free_port())};
  // torchrun would take --log for the start of one of its own flags.
  expect_same_run(train(start + Words{"--"} + reference_run() + words_of("--strategy fsdp")),
                  pytorch()["steps"], pytorch()["val_loss"], 1e-4);
}

/// Two network namespaces joined by a cable. Each lasts as long as the process that holds it.
class TwoMachines : public testing::Test {
 protected:
  void SetUp() override {
    if (!have_gloo()) GTEST_SKIP() << "this build has no Gloo";
    const Outcome probe = run(
        shell("unshare --user --map-root-user --net ip link add name one type veth peer name two"));
    if (probe.status != 0) GTEST_SKIP() << "network namespaces cannot be made here: " << probe.err;
    const Words hold = shell("echo ready; exec sleep 600");
    for (int node = 0; node < 2; ++node) {
      holders_[node].emplace((node == 0 ? words_of("unshare --user --map-root-user --net")
                                        : on(0) + words_of("unshare --net")) +
                             hold);
      ASSERT_TRUE(eventually([&] { return !holders_[node]->out().empty(); }));
    }
    ip(0,
       "link add name cable type veth peer name cable netns " + std::to_string(holders_[1]->id()));
    for (int node = 0; node < 2; ++node) {
      for (const std::string& step :
           Words{"address add 10.0.0." + std::to_string(node + 1) + "/24 dev cable",
                 "link set cable up", "link set lo up"})
        ip(node, step);
    }
  }

  Words on(int node) const {
    return {"nsenter",  "--user",
            "--net",    "--preserve-credentials",
            "--target", std::to_string(holders_[node]->id())};
  }
  void ip(int node, const std::string& command) const {
    const Outcome outcome = run(on(node) + words_of("ip " + command));
    ASSERT_EQ(outcome.status, 0) << outcome.err;
  }
  Words start(int node) const {
    return on(node) + program("shardgrad") +
           words_of("run --nnodes=2 --nproc_per_node=2 --master_addr=10.0.0.1 --node_rank=" +
                    std::to_string(node));
  }

  Words trainer = small_model() + words_of("--dropout 0.2 --strategy fsdp");

 private:
  std::array<std::optional<Process>, 2> holders_;
};

TEST_F(TwoMachines, TrainLikeOneRank) {
  Process second(start(1) + trainer);
  expect_same_run(train(start(0) + trainer), train(trainer), 1e-4);
  EXPECT_EQ(second.wait().status, 0);
}

TEST_F(TwoMachines, BothEndWhenTheCableIsCut) {
  const Words endless = trainer + words_of("--steps 10000000 --timeout 3");
  Process first(start(0) + endless);
  Process second(start(1) + endless);
  ASSERT_TRUE(eventually([&] { return first.out().find("step 1/") != std::string::npos; }));
  ip(1, "link set cable down");
  for (Process* side : {&first, &second}) {
    const Outcome outcome = side->wait();
    EXPECT_EQ(outcome.status, 1);
    EXPECT_THAT(outcome.err,
                testing::ContainsRegex(side == &first ? "error: ranks? [01, ]*[23].* 3 s"
                                                      : "error: ranks? [01].* 3 s"));
  }
}

}  // namespace
