#include "shardgrad/distributed/data/balancer.h"

#include <cmath>
#include <numeric>

#include "shardgrad/autograd/ops/creation.h"

namespace shardgrad::detail {

Share Balancer::share_of(std::int64_t total) const {
  const int ranks = group_.size();
  if (total < ranks || std::ranges::count(speeds_, 0.0) > 0)
    return Share::equal(total, group_.rank(), ranks);
  const double samples_per_speed =
      static_cast<double>(total) / std::accumulate(speeds_.begin(), speeds_.end(), 0.0);
  Share share{0, 0};
  double speed_so_far = 0;
  for (int rank = 0; rank <= group_.rank(); ++rank) {
    speed_so_far += speeds_[rank];
    const std::int64_t end =
        std::clamp<std::int64_t>(std::llround(speed_so_far * samples_per_speed), share.end() + 1,
                                 total - (ranks - 1 - rank));
    share = {share.end(), end - share.end()};
  }
  return share;
}

void Balancer::begin_step() {
  began_ = Clock::now();
  waited_before_ = Waiting::of_this_rank().total;
}

void Balancer::end_step(std::int64_t samples) {
  constexpr double responsiveness = 0.3;  // one slow step moves the shares only a little
  const auto computing = Clock::now() - began_ - (Waiting::of_this_rank().total - waited_before_);
  const double speed = static_cast<double>(samples) /
                       std::max(std::chrono::duration<double>(computing).count(), 1e-6);
  const Tensor all = empty({group_.size()}, {.dtype = float64});
  group_.all_gather_async(all, tensor(speed, {.dtype = float64}), "the ranks' speeds").wait();
  const std::vector<double> measured = all.to_vector<double>();
  for (std::size_t rank = 0; rank < measured.size(); ++rank) {
    if (measured[rank] > 0)
      speeds_[rank] =
          std::lerp(speeds_[rank], measured[rank], speeds_[rank] == 0 ? 1 : responsiveness);
  }
}

}  // namespace shardgrad::detail
