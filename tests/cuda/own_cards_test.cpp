// Processes that a launcher shows different cards.

#include <fmt/core.h>

#include "cuda/gpu.h"
#include "support/gpt_runs.h"

namespace {

using namespace support;
using sg::dist::Backend;
using testing::HasSubstr;

class OwnCards : public WithCards<1> {
 protected:
  void SetUp() override {
    if (!sg::cuda::is_available() || !sg::cuda::get_device_name().starts_with("Simulated") ||
        !have_gloo())
      GTEST_SKIP() << "needs the simulator, and Gloo";
  }

  /// Each rank sees `count` cards from `first` on. Both are arithmetic on RANK.
  static Words seeing(int ranks, const std::string& first, const std::string& count) {
    return launcher(ranks) + Words{"sh", "-c",
                                   "CUDA_SIM_FIRST_DEVICE=$((" + first + ")) CUDA_SIM_DEVICES=$((" +
                                       count + ")) exec \"$@\"",
                                   "sh"};
  }

  static void expect_cards(const Words& start, const Words& expected) {
    const Outcome outcome = run(start + these_tests("OwnCards.DISABLED_Print"));
    for (std::size_t rank = 0; rank < expected.size(); ++rank) {
      EXPECT_THAT(outcome.err,
                  HasSubstr("rank " + std::to_string(rank) + " has " + expected[rank] + ";"));
    }
  }
};

TEST_F(OwnCards, DISABLED_Print) {
  const auto print = [](const sg::dist::ProcessGroup& world) {
    const std::optional<sg::Device> card = sg::dist::own_card(world);
    fmt::print(stderr, "rank {} has {}; {} and {}\n", world.rank(),
               card ? to_string(*card) : "none", world.backend(), world.backend(gpu));
  };
  sg::dist::spawn(print, {.backend = Backend::gloo_nccl});
}

TEST_F(OwnCards, GoByIdentityAndNotByCount) {
  expect_cards(seeing(2, "0", "2"), {"cuda:0", "cuda:1"});
  expect_cards(seeing(2, "RANK", "1"), {"cuda:0", "cuda:0"});
  expect_cards(seeing(4, "RANK / 2 * 2", "2"), {"cuda:0", "cuda:1", "cuda:0", "cuda:1"});
  expect_cards(seeing(2, "0", "2 - RANK"), {"cuda:1", "cuda:0"});
  expect_cards(seeing(2, "0", "1"), {"none", "none"});
}

TEST_F(OwnCards, GlooWithNcclCanBeAskedForUnderMpirun) {
  if (!have_mpi()) GTEST_SKIP() << "this build has no MPI";
  const Words start{"env", "GLOO_SOCKET_IFNAME=lo", "MASTER_PORT=" + std::to_string(free_port())};
  EXPECT_THAT(run(start + mpirun(2) + these_tests("OwnCards.DISABLED_Print")).err,
              HasSubstr("rank 1 has cuda:1; gloo and nccl"));
  EXPECT_THAT(run(small_model() + words_of("--steps 1 --device cuda --backend gloo+nccl")).out,
              HasSubstr("on 1 rank (nccl)"));
}

TEST_F(OwnCards, ATrainerTakesThemOrSaysWhyNot) {
  // The simulator's NCCL does not reach from one process to another.
  Words trainer = small_model() + words_of("--steps 1 --val-fraction 0.03 --backend gloo");
  const auto device = std::ranges::find(trainer, "--device");
  trainer.erase(device, device + 2);
  EXPECT_THAT(run(seeing(2, "RANK", "1") + trainer).out, HasSubstr("2 ranks (gloo), cuda"));
  const Outcome short_of_cards = run(seeing(2, "0", "RANK") + trainer);
  EXPECT_THAT(short_of_cards.out, HasSubstr("2 ranks (gloo), cpu"));
  EXPECT_THAT(short_of_cards.err,
              HasSubstr("not every rank has a card of its own: the job sees 1"));
}

}  // namespace
