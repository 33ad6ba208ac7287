#include <fmt/core.h>

#include "cuda/gpu.h"
#include "support/gpt_runs.h"

namespace {

using namespace support;
using sg::dist::Backend;
using sg::dist::ProcessGroup;
using sg::dist::ReduceOp;
using Gpu = WithCards<1>;
using TwoGpus = WithCards<2>;

void check_collectives(ProcessGroup& world) {
  const sg::Device device = sg::cuda::device(world.rank() % sg::cuda::device_count());
  for (const sg::DType dtype :
       {sg::uint8, sg::int32, sg::int64, sg::float16, sg::bfloat16, sg::float32, sg::float64}) {
    const auto values = [&](const sg::Tensor& numbers) { return numbers.to(device).to(dtype); };
    const auto own = [&] { return values(sg::arange(6) * 2 + 4 * world.rank()); };
    for (const auto& [op, expected] : {std::pair(ReduceOp::sum, sg::arange(6) * 4 + 4),
                                       std::pair(ReduceOp::avg, sg::arange(6) * 2 + 2),
                                       std::pair(ReduceOp::min, sg::arange(6) * 2),
                                       std::pair(ReduceOp::max, sg::arange(6) * 2 + 4)}) {
      const sg::Tensor whole = own();
      world.all_reduce(whole, op);
      EXPECT_TRUE(identical(whole, values(expected)));
      const sg::Tensor part = values(sg::zeros({3}));
      world.reduce_scatter(part, own(), op);
      EXPECT_TRUE(identical(part, values(expected.view({2, 3})[world.rank()])));
    }
    const sg::Tensor both = values(sg::zeros({2, 6}));
    world.all_gather(both, own());
    EXPECT_TRUE(identical(both, values(sg::stack({sg::arange(6) * 2, sg::arange(6) * 2 + 4}))));
    const sg::Tensor swapped = values(sg::zeros({2, 3}));
    world.all_to_all(swapped, own());
    EXPECT_TRUE(identical(swapped, both.view({2, 2, 3}).select(1, world.rank())));
    EXPECT_TRUE(identical(world.all_gather(own().slice(0, 0, 2 + 3 * world.rank())),
                          sg::cat({both[0].slice(0, 0, 2), both[1].slice(0, 0, 5)})));
    const auto parts =
        world.all_to_all({own().slice(0, 0, 0), own().slice(0, 0, 4 - world.rank())});
    EXPECT_TRUE(identical(parts[0], both[0].slice(0, 0, 4L * world.rank())));
    EXPECT_TRUE(identical(parts[1], both[1].slice(0, 0, 3L * world.rank())));
    const sg::Tensor shared = own();
    world.broadcast(shared, 1);
    EXPECT_TRUE(identical(shared, both[1]));
    // The tensor of a dropped handle must not be reused while the collective still needs it.
    static_cast<void>(world.all_reduce_async(own()));
  }
  const sg::Tensor theirs = sg::empty({3}, {.device = device});
  sg::dist::Work sending =
      world.send_async(sg::full({3}, world.rank() + 1.0, {.device = device}), 1 - world.rank());
  world.recv(theirs, 1 - world.rank());
  sending.wait();
  const ProcessGroup reversed = world.split(0, -world.rank());
  reversed.broadcast(theirs, 0);
  reversed.configure({.all_reduce = sg::dist::AllReduceAlgorithm::ring});
  reversed.all_reduce(theirs);
  EXPECT_TRUE(identical(theirs.to(sg::cpu), sg::full({3}, 2.0)));

  const sg::Tensor flags = sg::tensor({true, world.rank() == 0, false}).to(device);
  world.all_reduce(flags);
  EXPECT_EQ(flags.to(sg::int64).to_vector<std::int64_t>(), (std::vector<std::int64_t>{1, 1, 0}));
  world.all_reduce(sg::empty({0}, {.device = device}));
}

TEST_F(TwoGpus, CollectivesRunOnNccl) {
  sg::dist::spawn(check_collectives, {.ranks = 2, .backend = Backend::nccl});
}

/// Two processes that NCCL takes for two machines, so that they may share a card.
const Words two_hosts =
    words_of("env NCCL_NET=Socket NCCL_P2P_DISABLE=1 NCCL_SHM_DISABLE=1 CUDA_VISIBLE_DEVICES=0") +
    launcher(2) + Words{"sh", "-c", R"(NCCL_HOSTID=rank$RANK exec "$@")", "sh"};

class SharedCard : public Gpu {
 protected:
  void SetUp() override {
    if (!std::filesystem::exists("/dev/nvidiactl") || !have_gloo())
      GTEST_SKIP() << "needs a real card, and Gloo";
    Gpu::SetUp();
  }
};

TEST_F(SharedCard, DISABLED_Collectives) {
  sg::dist::spawn(check_collectives, {.backend = Backend::nccl, .timeout_seconds = 30});
}

TEST_F(SharedCard, CollectivesRunOnNccl) {
  const Outcome outcome = run(two_hosts + these_tests("SharedCard.DISABLED_Collectives"));
  EXPECT_EQ(outcome.status, 0) << outcome.out << outcome.err;
}

TEST_F(Gpu, CollectivesRunThroughTheHost) {
  sg::dist::spawn(check_collectives, {.ranks = 2, .backend = Backend::threads});
}

TEST_F(TwoGpus, AMismatchIsAnErrorBeforeItReachesNccl) {
  const auto job = [](ProcessGroup& world) {
    const sg::Device device = sg::cuda::device(world.rank());
    world.all_reduce(sg::ones({1}, {.device = device}));
    world.all_reduce(sg::ones({4 + world.rank()}, {.device = device}));
  };
  EXPECT_TRUE(
      fails_with([&] { on_ranks(2, job); }, {"of 4 float32 on a GPU", "of 5 float32 on a GPU"}));
}

TEST_F(Gpu, NcclExplainsThatRanksCannotShareACard) {
  const auto job = [](ProcessGroup& world) { world.all_reduce(sg::ones({1}, {.device = gpu})); };
  EXPECT_TRUE(fails_with([&] { on_ranks(2, job); }, {"a card of its own"}));
}

void expect_parity(const Words& command, const std::string& precision) {
  const auto log = train(command + Words{"--device", "cuda", "--precision", precision});
  expect_same_run(log, pytorch()["steps"], pytorch()["val_loss"],
                  precision == "fp32" ? 1e-4 : 0.02);
}

const Words sharded{"--strategy", "fsdp", "--recompute"};

/// The seed picks the simulator's schedule, and means nothing to a real card.
class TwoGpusMatchPyTorch : public TwoGpus,
                            public testing::WithParamInterface<std::tuple<bool, const char*, int>> {
};

TEST_P(TwoGpusMatchPyTorch, ForTwelveSteps) {
  const auto [fsdp, precision, seed] = GetParam();
  const Words schedule{"env", "CUDA_SIM_SEED=" + std::to_string(seed)};
  expect_parity(schedule + reference_run() + Words{"--ranks", "2", "--backend", "nccl"} +
                    (fsdp ? sharded : Words{}),
                precision);
}

std::string run_name(const testing::TestParamInfo<TwoGpusMatchPyTorch::ParamType>& info) {
  const auto [fsdp, precision, seed] = info.param;
  return fmt::format("{}_{}_schedule_{}", fsdp ? "fsdp_recompute" : "ddp", precision, seed);
}

INSTANTIATE_TEST_SUITE_P(Nccl, TwoGpusMatchPyTorch,
                         testing::Combine(testing::Bool(), testing::Values("fp32", "bf16"),
                                          testing::Range(0, 4)),
                         run_name);

const Words two_rank_layouts{"--strategy ddp",
                             "--strategy zero1 --accumulate 2",
                             "--strategy zero2",
                             "--strategy fsdp --recompute",
                             "--strategy hsdp --shard-size 1",
                             "--tp 2",
                             "--pp 2 --accumulate 3"};

class EveryLayout : public testing::TestWithParam<int> {
 protected:
  static void expect_like_the_cpu(const Words& start, const std::string& flags) {
    const Words command =
        small_model() +
        words_of("--dropout 0.2 --batch 3 --steps 3 --val-fraction 0.03 --timeout 30 --sample 1");
    SCOPED_TRACE(flags);
    expect_same_run(train(start + command + words_of("--device cuda " + flags)), train(command),
                    1e-4);
  }
};

TEST_P(EveryLayout, MatchesTheCpuOverNccl) {
  const std::string flags = two_rank_layouts[GetParam()] + " --backend nccl --ranks 2";
  if (sg::cuda::device_count() >= 2)
    return expect_like_the_cpu({"env", "CUDA_SIM_SEED=" + std::to_string(GetParam())}, flags);
  if (!sg::cuda::is_available() || !have_gloo())
    GTEST_SKIP() << "needs two CUDA devices, or one and Gloo";
  expect_like_the_cpu(two_hosts, flags);
}

INSTANTIATE_TEST_SUITE_P(Cuda, EveryLayout, testing::Range<int>(0, 7));

TEST_F(Gpu, DataParallelBalancingAndResumingMatchTheCpu) {
  const TemporaryFolder folder;
  const Words command =
      small_model() + words_of("--dropout 0.2 --batch 3 --steps 4 --val-fraction 0.03 --sample 1");
  const Words saving{"--device", "cuda",         "--save", folder / "run",
                     "--resume", folder / "run", "--log",  folder / "log"};
  for (const char* layout : {"--strategy dp --ranks 2 --stop-after 2",
                             "--strategy fsdp --ranks 2 --backend threads --balance --compress"}) {
    const Outcome outcome = run(command + saving + words_of(layout));
    ASSERT_EQ(outcome.status, 0) << outcome.err;
  }
  expect_same_run(read_log(folder / "log"), train(command), 1e-4);
}

TEST_F(Gpu, ATraceIsTimedOnTheCardAndMakesAReport) {
  const TemporaryFolder folder;
  train(small_model() +
        words_of("--device cuda --ranks 2 --backend threads --strategy fsdp --steps 2 "
                 "--val-fraction 0 --sample 0") +
        Words{"--trace", folder / "trace"});
  EXPECT_EQ(
      run(program("shardgrad") + Words{"report", folder / "trace", "-o", folder / "page"}).status,
      0);
  EXPECT_THAT(read_file(folder / "page"),
              testing::AllOf(testing::HasSubstr("<rect class=\"all_gather\""),
                             testing::HasSubstr("<td>linear")));
}

TEST_F(Gpu, OneCardMatchesPyTorchInFloat16) { expect_parity(reference_run(), "fp16"); }

TEST_F(Gpu, TwoProcessesMatchPyTorchThroughMpi) {
  if (!have_mpi()) GTEST_SKIP() << "there is no MPI";
  expect_parity(mpirun(2) + reference_run() + sharded + Words{"--backend", "mpi"}, "fp32");
}

TEST_F(Gpu, AHalfResidualMatchesPyTorch) {
  expect_parity(reference_run() + Words{"--half-residual"}, "bf16");
}

TEST_F(Gpu, DropoutOnPaddedSamplesIsTheCpus) {
  const auto dropped = [](sg::Device device) {
    std::vector<sg::Tensor> parts;
    on_ranks(1, [&](ProcessGroup& world) {
      sg::manual_seed(1);
      const sg::Tensor ones = sg::ones({4, 2, 5, 8});
      for (const auto& batch :
           sg::dist::DataLoader({ones, ones}, world, {.global_batch = 4, .padded = true})) {
        const sg::Tensor x = sg::dropout(batch.microbatch(1, 2).to(device).inputs, 0.5);
        parts.push_back(sg::scaled_dot_product_attention(x, x, x, {.dropout_p = 0.5}));
      }
    });
    return sg::cat(parts);
  };
  EXPECT_TRUE(close(dropped(gpu), dropped(sg::cpu)));
}

}  // namespace
