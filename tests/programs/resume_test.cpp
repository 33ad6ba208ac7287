#include <fmt/core.h>

#include <csignal>
#include <fstream>
#include <random>
#include <thread>

#include "support/gpt_runs.h"

namespace {

using namespace support;
using nlohmann::json;
using testing::HasSubstr;

class Resume : public testing::Test {
 protected:
  std::size_t steps_logged() const { return read_log(log).size(); }
  std::int64_t newest_step() const {
    std::string newest = "-0";
    for (const auto& entry : std::filesystem::directory_iterator(folder / "run")) {
      if (!entry.path().has_extension())
        newest = std::max(newest, entry.path().filename().string());
    }
    return std::stoll(newest.substr(newest.rfind('-') + 1));
  }

  TemporaryFolder folder;
  std::filesystem::path log = folder / "log.jsonl";
  Words model = small_model() + words_of("--dropout 0.2 --batch 5 --val-fraction 0.03");
  Words saving{"--save", folder / "run", "--resume", folder / "run", "--log", log};
};

TEST_F(Resume, AnotherLayoutAfterEveryStepFollowsTheUninterruptedRun) {
  int step = 0;
  for (const char* layout :
       {"--ranks 3 --strategy fsdp", "--ranks 2 --strategy dp --compress",
        "--ranks 8 --tp 2 --pp 2 --strategy zero2 --compress", "--ranks 4 --tp 4",
        "--ranks 4 --strategy hsdp --shard-size 2", "--ranks 2"}) {
    const Outcome outcome =
        run(model + saving + words_of(layout) + Words{"--stop-after", std::to_string(++step)});
    ASSERT_EQ(outcome.status, 0) << outcome.err;
    EXPECT_THAT(outcome.out,
                HasSubstr(step == 1 ? "starting afresh"
                                    : "resuming after step " + std::to_string(step - 1)));
  }
  expect_same_run(read_log(log), train(model), 1e-4);
}

TEST_F(Resume, TheSameLayoutGivesTheSameBitsForEveryTrainer) {
  const Words layout = words_of("--device cpu --ranks 2 --strategy fsdp --precision fp16");
  for (const Words& trainer :
       {model, program("train_mlp") + words_of("--epochs 3 --batch 400"),
        program("train_transformer") + words_of("--vocab 9 --length 4 --width 8 --heads 2 --layers "
                                                "1 --feed-forward 8 --steps 6 --dropout 0.1")}) {
    std::filesystem::remove_all(folder / "run");
    for (const char* stop : {"3", "4", "99", "99"})
      ASSERT_EQ(run(trainer + layout + saving + Words{"--stop-after", stop}).status, 0);
    expect_same_run(read_log(log), train(trainer + layout), 0);
  }
}

TEST_F(Resume, VersionOneCheckpointsStillLoad) {
  const json expected = json::parse(read_file(fixture("checkpoint_v1/expected.json")));
  for (const char* name : {"plain", "compressed"}) {
    const Words flags =
        expected["flags"].get<Words>() + Words{"--resume", fixture("checkpoint_v1") / name};
    expect_same_run(train(on_text() + flags), expected["log"].get<std::vector<json>>(), 1e-4);
  }
}

TEST_F(Resume, DivergenceNeverReplacesAGoodCheckpoint) {
  ASSERT_EQ(run(model + saving + words_of("--stop-after 2 --keep 1")).status, 0);
  expect_one_error(model + saving + words_of("--lr 1e30 --save-every 1 --keep 1 --ranks 2"),
                   "step 3: training has diverged");
  EXPECT_EQ(newest_step(), 2);
}

TEST_F(Resume, ADamagedCheckpointIsReportedAndRedone) {
  ASSERT_EQ(run(model + saving + words_of("--stop-after 4 --save-every 2")).status, 0);
  std::filesystem::resize_file(folder / "run/checkpoint-000002-step-4/shard-00000.safetensors",
                               100);
  const Outcome outcome = run(model + saving);
  EXPECT_THAT(outcome.err, HasSubstr("step-4/shard-00000.safetensors is truncated"));
  EXPECT_THAT(outcome.out, HasSubstr("resuming after step 2"));
  EXPECT_TRUE(exists(folder / "run/checkpoint-000001-step-2")) << "the damaged one is no fallback";
  expect_one_error(model + saving + words_of("--heads 2"), "4 heads, not 2");
  expect_same_run(read_log(log), train(model), 0);
}

TEST_F(Resume, ASignalSavesAtTheNextStep) {
  const Words start = have_gloo() ? launcher(2) : Words{};
  for (const int signal : {SIGTERM, SIGINT, SIGHUP, SIGUSR1}) {
    const std::size_t before = steps_logged();
    Process job(start + model + saving + words_of("--steps 1000000 --strategy fsdp"));
    ASSERT_TRUE(eventually([&] { return steps_logged() > before; }));
    kill(job.id(), signal);
    const Outcome outcome = job.wait();
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    EXPECT_EQ(newest_step(), steps_logged());
  }
}

TEST_F(Resume, MpirunLetsASlowStepSaveWithTheSettingsInTheDocs) {
  if (!have_mpi()) GTEST_SKIP() << "this build has no MPI";
  for (const int signal : {SIGTERM, SIGUSR1}) {
    const std::size_t before = steps_logged();
    Process job(Words{"env", "OMPI_MCA_odls_base_sigkill_timeout=4"} + mpirun(2) + model + saving +
                words_of("--steps 1000000 --link-latency 0.01"));
    ASSERT_TRUE(eventually([&] { return steps_logged() > before; }));
    kill(job.id(), signal);
    job.wait();
    EXPECT_EQ(newest_step(), steps_logged());
  }
}

/// Those of a process's threads that are at work and would run a handler for SIGTERM.
int busy_threads_open_to_signals(pid_t id) {
  int count = 0;
  for (const auto& thread : std::filesystem::directory_iterator(fmt::format("/proc/{}/task", id))) {
    std::ifstream status(thread.path() / "status");
    std::map<std::string, std::string> fields;
    for (std::string key, value; status >> key >> value && std::getline(status, fields[key]);)
      fields[key] = value;
    if (fields["State:"] != "R") continue;
    const bool blocked = (std::stoull(fields["SigBlk:"], nullptr, 16) >> (SIGTERM - 1U) & 1U) != 0;
    if (!blocked) ++count;
  }
  return count;
}

TEST_F(Resume, NoThreadThatComputesTakesAStopSignal) {
  for (const char* layout :
       {"--threads 2", "--ranks 2 --workers 1", "--ranks 2 --strategy dp --threads 4"}) {
    const std::size_t before = steps_logged();
    Process job(model + saving + words_of("--steps 1000000") + words_of(layout));
    ASSERT_TRUE(eventually([&] { return steps_logged() > before + 1; }));
    for (int look = 0; look < 100; ++look)
      ASSERT_EQ(busy_threads_open_to_signals(job.id()), 0) << layout;
    kill(job.id(), SIGTERM);
    EXPECT_EQ(job.wait().status, 0);
  }
}

TEST_F(Resume, ASignalSavesWithoutItsPipeAndNohupStillHolds) {
  Process job(Words{"bash", "-c", R"(trap '' HUP; exec "$@" > >(true))", "bash"} + model + saving +
              words_of("--steps 1000000"));
  ASSERT_TRUE(eventually([&] { return steps_logged() > 1; }));
  kill(job.id(), SIGHUP);
  const std::size_t at_hangup = steps_logged();
  ASSERT_TRUE(eventually([&] { return steps_logged() > at_hangup + 3; }));
  kill(job.id(), SIGINT);
  EXPECT_EQ(job.wait().status, 0);
  EXPECT_EQ(newest_step(), steps_logged());
}

TEST_F(Resume, TheLauncherLetsTheRanksSaveWhenItsPipeCloses) {
  if (!have_gloo()) GTEST_SKIP() << "this build has no Gloo";
  const Outcome outcome =
      run(Words{"bash", "-c", R"(exec "$@" > >(head -2))", "bash"} + launcher(2) +
          Words{"--label"} + model + saving + words_of("--steps 1000000"));
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_GT(newest_step(), 0);
}

TEST_F(Resume, ASignalEndsALongValidation) {
  write_file(folder / "ids", "");
  std::filesystem::resize_file(folder / "ids", 1L << 32);  // a hole, which takes no disk
  Words endless = model + saving + words_of("--data-format bytes --val-fraction 0.9 --steps 2");
  endless[2] = folder / "ids";
  for (const char* when : {"--eval-every 2", "--eval-every 3"}) {
    std::filesystem::remove_all(folder / "run");
    std::filesystem::remove(log);
    Process job(endless + words_of(when));
    ASSERT_TRUE(eventually([&] { return steps_logged() == 2; }));
    std::this_thread::sleep_for(std::chrono::milliseconds(300));
    kill(job.id(), SIGTERM);
    EXPECT_THAT(job.wait().out, HasSubstr("stopped after step 2"));
    EXPECT_EQ(newest_step(), 2);
  }
}

TEST_F(Resume, GoingBackOrStartingAgainLosesNothing) {
  ASSERT_EQ(run(model + saving + words_of("--save-every 2 --keep 3")).status, 0);
  const std::string first_log = read_file(log);
  const std::string last = folder / "run/checkpoint-000003-step-6";
  const Words short_run = model + words_of("--save-every 1 --keep 1 --stop-after 4") +
                          Words{"--save", folder / "run", "--log", log};

  const Outcome back = run(short_run + Words{"--resume", folder / "run/checkpoint-000001-step-2"});
  EXPECT_THAT(back.err, HasSubstr("pass --resume " + last));
  EXPECT_EQ(read_file(folder / "log.jsonl.1"), first_log);
  const std::string second_log = read_file(log);
  EXPECT_THAT(run(short_run).err, HasSubstr("checkpoint-000005-step-4. Its log is now"));
  EXPECT_EQ(read_file(folder / "log.jsonl.2"), second_log);
  EXPECT_THAT(run(model + Words{"--resume", last}).out, HasSubstr("resuming after step 6"));
  EXPECT_EQ(run(model + saving).err, "");
}

TEST_F(Resume, ALogThatGoesFurtherOrIsNoLogIsKept) {
  ASSERT_EQ(run(model + saving + words_of("--save-every 3")).status, 0);
  const std::string first_log = read_file(log);
  const Words back = model + Words{"--log", log, "--stop-after", "4", "--save", folder / "other"};
  EXPECT_THAT(run(back + Words{"--resume", folder / "run/checkpoint-000001-step-3"}).err,
              HasSubstr("log.jsonl.1"));
  EXPECT_EQ(read_file(folder / "log.jsonl.1"), first_log);

  write_file(log, "my notes");
  EXPECT_THAT(run(model + saving).err, HasSubstr("log.jsonl.2"));
  EXPECT_EQ(read_file(folder / "log.jsonl.2"), "my notes");
}

TEST_F(Resume, AValidationThatIsDoneAgainIsLoggedOnce) {
  ASSERT_EQ(run(model + saving).status, 0);
  for (int again = 0; again < 2; ++again) {
    const Words scoring{"--resume", folder / "run", "--log", log, "--eval-every", "6"};
    ASSERT_EQ(run(model + scoring).status, 0);
    EXPECT_EQ(steps_logged(), 6 + 1 + 1);
  }
}

TEST_F(Resume, AJobThatWaitsForTheFolderGoesOnFromTheLastSave) {
  Process first(model + saving + words_of("--steps 1000000"));
  ASSERT_TRUE(eventually([&] { return steps_logged() > 0; }));
  Process second(model + saving + words_of("--steps 1000000 --stop-after 1"));
  ASSERT_TRUE(eventually([&] { return !second.out().empty(); }));
  std::this_thread::sleep_for(std::chrono::milliseconds(100));
  kill(first.id(), SIGTERM);
  ASSERT_EQ(first.wait().status, 0);
  const Outcome outcome = second.wait();
  // On a slow machine the wait may run out.
  EXPECT_THAT(outcome.out + outcome.err,
              testing::AnyOf(HasSubstr("resuming after step"), HasSubstr("another job is saving")));
}

TEST_F(Resume, ASecondJobInTheFolderIsRefused) {
  Process job(model + saving + words_of("--steps 1000000"));
  ASSERT_TRUE(eventually([&] { return steps_logged() > 0; }));
  expect_one_error(model + saving + words_of("--ranks 2"), "another job is saving into");
  kill(job.id(), SIGTERM);
  EXPECT_EQ(job.wait().status, 0);
  EXPECT_EQ(newest_step(), steps_logged());
}

TEST_F(Resume, SurvivesFiftyKillsWhileSavingEveryStep) {
  if (!have_gloo()) GTEST_SKIP() << "this build has no Gloo";
  const Words trainer = model + words_of("--steps 1000000 --strategy fsdp");
  std::mt19937 dice(1);
  std::filesystem::create_directory(folder / "run");
  for (int round = 0; round < 50; ++round) {
    const std::int64_t saved = newest_step();
    Process job(launcher(2) + trainer + saving + words_of("--save-every 1"));
    ASSERT_TRUE(eventually([&] {
      return job.out().find(saved == 0 ? "afresh"
                                       : "resuming after step " + std::to_string(saved) + ' ') !=
             std::string::npos;
    })) << job.out();
    const std::vector<pid_t> children = job.children();
    ASSERT_EQ(children.size(), 3) << "the keeper and two ranks";
    std::this_thread::sleep_for(std::chrono::microseconds(dice() % 40'000));
    std::vector<pid_t> victims{job.id()};
    std::ranges::copy_if(children, std::back_inserter(victims),
                         [](pid_t id) { return name_of(id) == "train_gpt"; });
    kill(victims.at(round % 3), SIGKILL);
    const Outcome outcome = job.wait();
    EXPECT_EQ(outcome.status, 128 + SIGKILL) << outcome.err;
    EXPECT_THAT(outcome.err, testing::Not(HasSubstr("damaged")));
    EXPECT_TRUE(eventually([&] { return std::ranges::none_of(children, is_running); }));
  }
  const Words to_the_end{"--stop-after", std::to_string(newest_step() + 2)};
  ASSERT_EQ(run(launcher(2) + trainer + saving + to_the_end).status, 0);
  expect_same_run(read_log(log), train(launcher(2) + trainer + to_the_end), 0);
}

TEST_F(Resume, TheLauncherRestartsAFailedJob) {
  if (!have_gloo()) GTEST_SKIP() << "this build has no Gloo";
  const Words trainer = model + words_of("--steps 60");
  Process job(launcher(2) + Words{"--max-restarts", "1"} + trainer + saving +
              words_of("--save-every 1"));
  ASSERT_TRUE(
      eventually([&] { return steps_logged() >= 3; }));  // the second save waited for the first
  for (const pid_t child : job.children()) {
    if (name_of(child) == "train_gpt") kill(child, SIGKILL);
  }
  const Outcome outcome = job.wait();
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_THAT(outcome.err, HasSubstr("restart 1 of 1"));
  EXPECT_THAT(outcome.out, HasSubstr("resuming after step"));
  expect_same_run(read_log(log), train(launcher(2) + trainer), 0);
}

}  // namespace
