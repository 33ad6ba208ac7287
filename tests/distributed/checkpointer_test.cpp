#include <sys/resource.h>

#include <csignal>
#include <future>

#include "distributed/models.h"
#include "shardgrad/distributed/state/manifest.h"

namespace {

using namespace support;
namespace fs = std::filesystem;
using sg::dist::ProcessGroup;
using testing::HasSubstr;

struct Training {
  explicit Training(const ProcessGroup& world, sg::dist::CheckpointerOptions options = {},
                    std::int64_t width = 7, std::int64_t blocks = 3)
      : model(make_stack(blocks, width), world),
        optimizer(model.parameters()),
        checkpoints(world, options) {
    checkpoints.add("model", *model);
    checkpoints.add("optimizer", optimizer);
  }
  fs::path step_and_save(const fs::path& folder, std::int64_t step) {
    optimizer.zero_grad();
    model(input_of(0, model->scale.numel())).sum().backward();
    optimizer.step();
    return checkpoints.save(folder, step);
  }
  sg::StateDict state() const {
    sg::StateDict both = model->state_dict();
    both.merge(optimizer.state_dict());
    return both;
  }

  sg::dist::FSDP<Stack> model;
  sg::optim::AdamW optimizer;
  sg::dist::Checkpointer checkpoints;
};

std::vector<std::string> names_in(const fs::path& folder) {
  std::vector<std::string> names;
  for (const auto& entry : fs::directory_iterator(folder)) names.push_back(entry.path().filename());
  std::ranges::sort(names);
  return names;
}

class Checkpoints : public testing::Test {
 protected:
  void save_steps(std::int64_t steps, sg::dist::CheckpointerOptions options = {}) {
    on_ranks(2, [&](ProcessGroup& world) {
      Training run(world, options);
      for (std::int64_t step = 1; step <= steps; ++step) run.step_and_save(folder.path(), step);
    });
  }
  sg::dist::Resumed resume(std::int64_t width = 7) {
    sg::dist::Resumed resumed;
    on_ranks(3, [&](ProcessGroup& world) {
      const sg::dist::Resumed own = Training(world, {}, width).checkpoints.resume(folder.path());
      if (world.rank() == 2) resumed = own;
    });
    return resumed;
  }

  TemporaryFolder folder;
  fs::path second = folder / "checkpoint-000002-step-2";
};

TEST_F(Checkpoints, LoadOnOtherRanksBitForBit) {
  for (const bool compress : {false, true}) {
    constexpr std::int64_t width = 601;  // a rank's part spans several compressed blocks
    sg::StateDict saved;
    sg::Tensor next_numbers;
    on_ranks(4, [&](ProcessGroup& world) {
      Training run(world, {.compress = compress}, width, 1);
      sg::rand({1});
      run.step_and_save(folder.path(), 5);
      const sg::StateDict state = run.state();
      if (world.rank() == 0) std::tie(saved, next_numbers) = std::pair(state, sg::rand({3}));
    });
    for (const int ranks : {1, 3}) {
      on_ranks(ranks, [&](ProcessGroup& world) {
        Training run(world, {}, width, 1);
        EXPECT_EQ(run.checkpoints.resume(folder.path()).step, 5);
        EXPECT_EQ(static_cast<bool>(identical(sg::rand({3}), next_numbers)), world.rank() == 0);
        expect_same_state(run.state(), saved, 0);
      });
    }
  }
}

TEST_F(Checkpoints, NoRankHoldsMoreThanItsShare) {
  on_ranks(4, [&](ProcessGroup& world) {
    Training run(world, {}, 128);
    run.step_and_save(folder.path(), 1);
    const std::int64_t state = sg::memory_stats().live_bytes;
    sg::reset_peak_memory_stats();
    run.checkpoints.save(folder.path(), 1);
    run.checkpoints.resume(folder.path());
    EXPECT_LT(sg::memory_stats().peak_bytes, 1.6 * state);  // old and new moments side by side
  });
}

TEST_F(Checkpoints, PruneOnlyWhatThisRunWrote) {
  save_steps(2);
  write_file(second / "notes.txt", "mine");
  write_file(folder / "checkpoint-notes", "mine");
  fs::create_directory(folder / "checkpoint-000003-step-3.partial");
  write_file(folder / "checkpoint-000003-step-3.partial/shard-00007.safetensors.0badf00d.partial",
             "half");
  on_ranks(1, [&](ProcessGroup& world) {
    Training(world, {.keep = 1})
        .step_and_save(folder.path(), 9);  // another run, which did not resume
    Training run(world, {.keep = 1});
    EXPECT_EQ(run.checkpoints.resume(second).step, 2);
    run.step_and_save(folder.path(), 3);
  });
  EXPECT_THAT(names_in(folder.path()),
              testing::ElementsAre("checkpoint-000002-step-2", "checkpoint-000003-step-9",
                                   "checkpoint-000004-step-3", "checkpoint-notes"));
  EXPECT_THAT(names_in(second), testing::ElementsAre("notes.txt"));
  EXPECT_EQ(resume().step, 3);
}

TEST_F(Checkpoints, DamageIsNamedAndTheOneBeforeIsUsed) {
  EXPECT_FALSE(resume().step);
  save_steps(2);
  for (const char* name : {"shard-00001.safetensors", "manifest.json"}) {
    const std::string whole = read_file(second / name);
    std::string flipped = whole;
    flipped[whole.rfind('2')] = '3';
    for (const auto& [contents, reason] : {std::pair(flipped, "checksum differs"),
                                           {whole.substr(0, 90), "truncated"},
                                           {"", "No such file"}}) {
      contents.empty() ? static_cast<void>(fs::remove(second / name))
                       : write_file(second / name, contents);
      const sg::dist::Resumed resumed = resume();
      EXPECT_EQ(resumed.step, 1);
      EXPECT_THAT(resumed.damaged, testing::ElementsAre(testing::AllOf(HasSubstr(second / name),
                                                                       HasSubstr(reason))));
    }
    write_file(second / name, whole);
  }
  EXPECT_EQ(resume().step, 2);
  EXPECT_TRUE(fails_with([&] { resume(8); }, {second.string(), "scale is [7] but should be [8]"}));

  fs::remove_all(folder / "checkpoint-000001-step-1");
  write_file(second / "shard-00000.safetensors", "");
  EXPECT_TRUE(fails_with([&] { resume(); }, {"no whole checkpoint", "shard-00000"}));
}

TEST_F(Checkpoints, ALaterFormatIsRefusedAndNotPassedOver) {
  save_steps(2);
  // The checksum is that of the other keys, as compact JSON.
  write_file(second / "manifest.json",
             R"({"crc32": 2628855717, "format": "shardgrad checkpoint", "version": 3})");
  EXPECT_TRUE(fails_with([&] { resume(); }, {"format version 3"}));
}

TEST_F(Checkpoints, AFullDiskOrNanLeavesTheEarlierOne) {
  on_ranks(2, [&](ProcessGroup& world) {
    Training run(world, {.keep = 1}, 64);
    run.step_and_save(folder.path(), 1);
    rlimit usual{};
    getrlimit(RLIMIT_FSIZE, &usual);
    world.barrier();
    const rlimit tight{10'000, usual.rlim_max};
    std::signal(SIGXFSZ, SIG_IGN);
    setrlimit(RLIMIT_FSIZE, &tight);
    const auto failed = fails_with([&] { run.step_and_save(folder.path(), 2); },
                                   {"cannot save step 2", "File too large"});
    setrlimit(RLIMIT_FSIZE, &usual);
    EXPECT_TRUE(failed);

    if (world.rank() == 1) run.model->scale.local().fill_(NAN);
    EXPECT_TRUE(
        fails_with([&] { run.checkpoints.save(folder.path(), 3); }, {"model.scale holds NaN"}));
  });
  EXPECT_THAT(names_in(folder.path()), testing::ElementsAre("checkpoint-000001-step-1"));
  EXPECT_EQ(resume(64).step, 1);
}

TEST_F(Checkpoints, ABackgroundSaveHoldsTheStateOfItsCall) {
  sg::StateDict at_the_call;
  on_ranks(2, [&](ProcessGroup& world) {
    Training run(world);
    run.step_and_save(folder.path(), 1);
    const sg::StateDict state = sg::snapshot(run.state());
    std::promise<bool> trained_on;
    run.checkpoints.save_async(folder.path(), 2,
                               {.confirm = [&] { return trained_on.get_future().get(); }});
    run.optimizer.step();
    run.model(input_of(0, 7)).sum().backward();
    EXPECT_FALSE(exists(second));
    world.barrier();
    trained_on.set_value(true);
    EXPECT_EQ(run.checkpoints.wait(), second);

    run.checkpoints.save_async(folder.path(), 3, {.confirm = [] { return false; }});
    EXPECT_EQ(run.checkpoints.wait(), "");
    if (world.rank() == 0) at_the_call = state;
  });
  EXPECT_EQ(names_in(folder.path()).size(), 2);
  on_ranks(3, [&](ProcessGroup& world) {
    Training run(world);
    EXPECT_EQ(run.checkpoints.resume(folder.path()).step, 2);
    expect_same_state(run.state(), at_the_call, 0);
  });
}

TEST_F(Checkpoints, ABackgroundErrorReachesTheNextCallOrTheEnd) {
  const auto save_nan = [&](ProcessGroup& world, bool save_again) {
    Training run(world, {}, 64);
    if (world.rank() == 1) run.model->scale.local().fill_(NAN);
    run.checkpoints.save_async(folder.path(), 1);
    run.model->scale.local().fill_(1);
    if (!save_again) return;
    EXPECT_TRUE(fails_with([&] { run.checkpoints.save(folder.path(), 2); },
                           {"cannot save step 1", "model.scale holds NaN"}));
    run.checkpoints.save_async(folder.path(), 3);
  };
  EXPECT_TRUE(fails_with([&] { on_ranks(2, [&](ProcessGroup& world) { save_nan(world, false); }); },
                         {"cannot save step 1", "model.scale holds NaN"}));
  on_ranks(2, [&](ProcessGroup& world) { save_nan(world, true); });
  EXPECT_THAT(names_in(folder.path()), testing::ElementsAre("checkpoint-000001-step-3"));
}

TEST_F(Checkpoints, AFolderWithoutRoomIsRefusedWhenItIsClaimed) {
  on_ranks(2, [&](ProcessGroup& world) {
    EXPECT_TRUE(fails_with([&] { Training(world).checkpoints.claim(folder.path(), 1L << 60); },
                           {"no space left for", folder.path().string()}));
  });
}

TEST_F(Checkpoints, WeightsAreExtractedOneAtATime) {
  constexpr std::int64_t width = 300;
  sg::StateDict weights;
  on_ranks(3, [&](ProcessGroup& world) {
    Training run(world, {.compress = true}, width, 8);
    run.step_and_save(folder.path(), 4);
    const sg::StateDict whole = run.model->state_dict();
    if (world.rank() == 0) weights = whole;
  });
  const sg::dist::Checkpoint checkpoint(sg::dist::Checkpoint::list(folder.path()).at(0));
  EXPECT_THAT(checkpoint.parts(), testing::ElementsAre("model", "optimizer", "random"));
  sg::reset_peak_memory_stats();
  const std::int64_t before = sg::memory_stats().live_bytes;
  checkpoint.extract("model", folder / "weights.safetensors");
  EXPECT_LT(sg::memory_stats().peak_bytes - before, 2 * width * width * sizeof(float));
  expect_same_state(sg::load_safetensors(folder / "weights.safetensors"), weights, 0);
  EXPECT_TRUE(fails_with([&] { checkpoint.state("ema"); }, {"no part 'ema'"}));
}

TEST_F(Checkpoints, AManifestCannotLeadOutsideOrClaimWhatTheShardsLack) {
  save_steps(2, {.compress = true});
  const auto original = sg::detail::Manifest::read(second);
  sg::detail::Manifest changed = original;
  changed.tensors.at("model.scale").shape = {std::int64_t{1} << 50};
  changed.write(second);
  EXPECT_TRUE(fails_with([&] { resume(); }, {"model.scale"}));
  changed = original;
  changed.files["../shard-00000.safetensors"] = {};
  EXPECT_TRUE(fails_with([&] { changed.write(second); }, {"not the name of a shard"}));
}

}  // namespace
