#include <cmath>

#include "support/checks.h"

namespace {

using namespace support;
using sg::optim::ReduceLROnPlateau;

TEST(ReduceLROnPlateau, FollowsPyTorchAlsoWhenReloadedAfterEveryScore) {
  // What torch.optim.lr_scheduler.ReduceLROnPlateau gives for both lists of scores.
  const std::vector<double> expected{1,    1,    1,    0.5, 0.5, 0.5, 0.5, 0.25,
                                     0.25, 0.25, 0.25, 0.2, 0.2, 0.2, 0.2, 0.2};
  const std::vector<double> falling{5, 4, 4, 3.99, 4.5, 4, 4, 4, 3, 3, 3, 3, 3, 3, 3, 3};
  const std::vector<double> rising{1, 2, 2, 2.01, 1, 2, 2, 2, 3, 3, 3, 3, 3, 3, 3, 3};
  for (const bool higher : {false, true}) {
    sg::optim::SGD optimizer({sg::ones({1}, {.requires_grad = true})}, {.lr = 1});
    optimizer.add_param_group({sg::ones({1}, {.requires_grad = true})}, {.lr = 0.1});
    sg::StateDict state = ReduceLROnPlateau(optimizer).state_dict();
    std::vector<double> rates;
    for (const double score : higher ? rising : falling) {
      ReduceLROnPlateau plateau(optimizer, {.higher_is_better = higher,
                                            .factor = 0.5,
                                            .patience = 1,
                                            .threshold = 0.01,
                                            .cooldown = 2,
                                            .min_lr = 0.2});
      plateau.load_state_dict(state);
      plateau.step(score);
      state = plateau.state_dict();
      rates.push_back(optimizer.param_group().settings.at("lr"));
    }
    EXPECT_EQ(rates, expected);
    EXPECT_EQ(optimizer.param_group(1).settings.at("lr"), 0.1) << "min_lr raises no rate";
  }
}

TEST(ReduceLROnPlateau, TakesNanForNoImprovementAndRefusesBadOptions) {
  sg::optim::SGD optimizer({sg::ones({1}, {.requires_grad = true})}, {.lr = 1});
  ReduceLROnPlateau plateau(optimizer, {.factor = 0.5, .patience = 0});
  for (const double score : {std::nan(""), -1.0, -2.0}) plateau.step(score);
  EXPECT_EQ(optimizer.param_group().settings.at("lr"), 0.5);
  EXPECT_TRUE(fails_with([&] { ReduceLROnPlateau(optimizer, {.factor = 2}); }, {"factor", "2"}));
  EXPECT_TRUE(fails_with([&] { ReduceLROnPlateau(optimizer, {.patience = -1}); }, {"patience"}));
}

}  // namespace
