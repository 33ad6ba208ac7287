// What we make of launchers' variables. tools/cluster-check starts the launchers themselves.

#include "shardgrad/distributed/launching/environment.h"

#include <cstdlib>

#include "support/process.h"

namespace {

using namespace support;
using namespace sg::detail;

class Environment : public testing::Test {
 protected:
  /// Words such as NAME=value.
  void set(const std::string& variables) {
    for (const std::string& word : words_of(variables)) {
      names_.push_back(word.substr(0, word.find('=')));
      setenv(names_.back().c_str(), word.substr(word.find('=') + 1).c_str(), 1);
    }
  }
  void SetUp() override {
    set("SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=4 SLURM_NTASKS=4 "
        "SLURM_STEP_NUM_NODES=2 MASTER_ADDR= MASTER_PORT=");
  }
  void TearDown() override {
    for (const std::string& name : names_) unsetenv(name.c_str());
  }
  static RendezvousSettings settings() { return rendezvous_settings(detect_launch().value(), 1); }

 private:
  Words names_;
};

TEST_F(Environment, AStepMeetsOnItsFirstNode) {
  for (const auto& [list, first] : {std::pair("gpu[01-04,07]", "gpu01"),
                                    {"gpu[7,9]", "gpu7"},
                                    {"a-1,b[1-2]", "a-1"},
                                    {"r[08-09]-n[3,5]-ib,c", "r08-n3-ib"}}) {
    set(std::string("SLURM_STEP_NODELIST=") + list);
    EXPECT_EQ(settings().master.host, first);
  }
  set("SLURM_STEP_NUM_NODES=1");
  EXPECT_EQ(settings().master.host, "127.0.0.1");
  set("MASTER_ADDR=127.0.0.5 MASTER_PORT=1234");
  EXPECT_EQ(settings().master, (Endpoint{"127.0.0.5", 1234}));
}

TEST_F(Environment, OtherStepsAndJobsMeetElsewhere) {
  const RendezvousSettings first = settings();
  for (const char* other : {"SLURM_STEP_ID=1", "SLURM_STEP_ID=0 SLURM_JOB_ID=8"}) {
    set(other);
    EXPECT_NE(settings().master.port, first.master.port);
    EXPECT_NE(settings().job, first.job);
  }
}

TEST_F(Environment, OneTaskOrNoStepIsNoLauncher) {
  set("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=");
  EXPECT_FALSE(detect_launch());
  set("SLURM_STEP_NUM_TASKS=1 PMI_RANK=0 PMI_SIZE=1");
  EXPECT_FALSE(detect_launch());
}

TEST_F(Environment, TheInnermostLauncherCounts) {
  const auto launch = [] { return std::pair(detect_launch()->launcher, detect_launch()->rank); };
  set("PMI_RANK=0 PMI_SIZE=1");  // from the shell in which srun was typed
  EXPECT_EQ(launch(), std::pair(Launcher::srun, 1));
  set("PMI_RANK=2 PMI_SIZE=4 MPI_LOCALNRANKS=2");
  EXPECT_EQ(launch(), std::pair(Launcher::mpirun, 2));
  set("RANK=5 WORLD_SIZE=8");
  EXPECT_EQ(launch(), std::pair(Launcher::torchrun, 5));
}

}  // namespace
