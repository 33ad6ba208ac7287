// State that differs between ranks, in a checkpoint.

#include "distributed/models.h"

namespace {

using namespace support;
using sg::dist::ProcessGroup;
using sg::dist::Spread;
using testing::ElementsAre;

struct Counting : sg::nn::Module {
  sg::Tensor forward(const sg::Tensor& x) const { return layer(x); }

  sg::nn::Handle<sg::nn::Linear> layer = add<sg::nn::Linear>("layer", 3, 2);
  sg::Tensor& seen = add_buffer("seen", sg::zeros({2}));
};

struct Rows {
  sg::StateDict state_dict() const { return {{"rows", rows}}; }
  void load_state_dict(const sg::StateDict& state) { rows = state.at("rows").clone(); }

  sg::Tensor rows = sg::zeros({0});
};

/// Rank r of three has r rows, so together they are 10, 20 and 21.
sg::Tensor rows_of(int rank) { return sg::arange(rank).to(sg::float32) + 10 * rank; }

struct RankJob {
  RankJob(const ProcessGroup& world, std::optional<Spread> spread, bool sharded_model = false,
          bool compress = false)
      : checkpoints(world, {.compress = compress}) {
    if (sharded_model) sg::dist::FSDP<Counting>(model, world);
    checkpoints.add("model", *model);
    checkpoints.add("replay", replay, spread);
  }

  sg::nn::Handle<Counting> model = sg::nn::make<Counting>();
  Rows replay;
  sg::dist::Checkpointer checkpoints;
};

class RankState : public testing::Test {
 protected:
  void save(std::optional<Spread> spread, bool compress = false) const {
    on_ranks(3, [&](ProcessGroup& world) {
      RankJob job(world, spread, false, compress);
      job.model->seen.fill_(5 + world.rank());
      job.replay.rows = rows_of(world.rank());
      job.checkpoints.save(folder.path(), 1);
    });
  }
  static void expect_own_state(const std::filesystem::path& saved, std::optional<Spread> spread) {
    on_ranks(3, [&](ProcessGroup& world) {
      RankJob job(world, spread);
      EXPECT_THAT(job.checkpoints.resume(saved).from_one_rank, testing::IsEmpty());
      EXPECT_TRUE(identical(job.model->seen, sg::full({2}, 5.0 + world.rank())));
      EXPECT_TRUE(identical(job.replay.rows, rows_of(world.rank())));
    });
  }

  TemporaryFolder folder;
};

TEST_F(RankState, EachRankGetsItsOwnOnTheSameLayout) {
  for (const Spread spread : {Spread::equal, Spread::replicated, Spread::sharded}) {
    save(spread, spread == Spread::replicated);
    expect_own_state(folder.path(), spread);
  }
}

TEST_F(RankState, VersionTwoCheckpointsStillLoad) {
  expect_own_state(fixture("checkpoint_v2"), {});
}

TEST_F(RankState, AnotherLayoutRefusesItUnlessItIsDeclared) {
  save({});
  for (const int ranks : {2, 3}) {
    on_ranks(ranks, [&](ProcessGroup& world) {
      RankJob undeclared(world, {}, true);
      EXPECT_TRUE(fails_with([&] { undeclared.checkpoints.resume(folder.path()); },
                             {"'replay.rows' differed between the 3 ranks", "Spread::sharded"}));
      EXPECT_TRUE(identical(undeclared.model->seen, sg::zeros({2})));

      RankJob declared(world, Spread::replicated, true);
      EXPECT_THAT(declared.checkpoints.resume(folder.path()).from_one_rank,
                  ElementsAre("model", "replay"));
      EXPECT_TRUE(identical(declared.model->seen, sg::full({2}, 5.0)));
      EXPECT_TRUE(identical(declared.replay.rows, rows_of(0)));
    });
  }
}

TEST_F(RankState, ShardedRowsAreDividedAnew) {
  for (const Spread declared_when_saving : {Spread::sharded, Spread::equal}) {
    save(declared_when_saving);
    for (const int ranks : {1, 2, 4}) {
      on_ranks(ranks, [&](ProcessGroup& world) {
        RankJob job(world, Spread::sharded);
        job.checkpoints.resume(folder.path());
        EXPECT_LE(job.replay.rows.size(0), (3 + ranks - 1) / ranks);
        EXPECT_THAT(world.all_gather(job.replay.rows).to_vector<float>(), ElementsAre(10, 20, 21));
      });
    }
  }
}

TEST_F(RankState, EqualStateKeepsVersionOneAndLoadsAnywhere) {
  on_ranks(3, [&](ProcessGroup& world) {
    RankJob job(world, {}, true);
    job.replay.rows = rows_of(2);
    EXPECT_THAT(read_file(job.checkpoints.save(folder.path(), 1) / "manifest.json"),
                testing::HasSubstr("\"version\": 1"));
  });
  on_ranks(2, [&](ProcessGroup& world) {
    RankJob job(world, {});
    job.checkpoints.resume(folder.path());
    EXPECT_TRUE(identical(job.replay.rows, rows_of(2)));
  });
}

}  // namespace
