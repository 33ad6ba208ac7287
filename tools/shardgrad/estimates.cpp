#include "estimates.h"

#include <algorithm>
#include <cmath>

namespace tools {
namespace {

class Planner {
 public:
  Planner(std::string_view strategy, const Setup& setup) : strategy_(strategy), setup_(setup) {}

  Estimate estimate() const {
    const auto [forward, backward, once] = traffic();
    Estimate result{weights() + gradients() + optimizer(),
                    setup_.accumulate * (forward + backward) + once.before + once.after};
    if (setup_.gpt) result.peak_bytes = peak();
    if (setup_.flops > 0 && setup_.tokens > 0 && (setup_.link_speed > 0 || setup_.ranks == 1))
      result.step_seconds = seconds();
    return result;
  }

 private:
  /// Bytes sent in each microbatch's forward and backward, and in the first forward and last
  /// backward.
  struct Traffic {
    double forward = 0;
    double backward = 0;
    struct {
      double before = 0;
      double after = 0;
    } once;
  };

  bool shards_weights() const { return strategy_ == "fsdp" || strategy_ == "hsdp"; }
  bool shards_gradients() const { return shards_weights() || strategy_ == "zero2"; }
  bool shards_optimizer() const { return shards_gradients() || strategy_ == "zero1"; }
  double shards() const { return strategy_ == "hsdp" ? setup_.shard_size : setup_.ranks; }

  double held(int part, bool sharded) const {
    return setup_.parameters * setup_.bytes_per_param[part] / (sharded ? shards() : 1);
  }
  double weights() const { return held(0, shards_weights()); }
  double gradients() const { return held(1, shards_gradients()); }
  double optimizer() const { return held(2, shards_optimizer()); }
  double gathered_element() const {
    return setup_.half && shards_weights() ? 2 : setup_.bytes_per_param[0];
  }

  Traffic traffic() const {
    const auto others = [](double ranks) { return (ranks - 1) / ranks; };
    const double gather = setup_.parameters * gathered_element() * others(shards());
    const double scatter = held(1, false) * others(shards());
    if (strategy_ == "dp") return {.forward = held(0, false) * (setup_.ranks - 1)};
    if (strategy_ == "ddp") return {.once = {.after = 2 * scatter}};
    if (strategy_ == "zero1") return {.once = {gather, scatter}};
    if (strategy_ == "zero2") return {.backward = scatter, .once = {.before = gather}};
    const double regathered =
        setup_.gpt ? 1 - setup_.gpt->root / setup_.parameters : 1;  // the root stays
    return {gather,
            regathered * gather + scatter,
            {.after = 2 * gradients() * others(setup_.ranks / shards())}};
  }

  double samples_at_once() const {
    return std::ceil(std::ceil(setup_.batch / setup_.ranks) / setup_.accumulate);
  }

  double peak() const {
    const DecoderShape& gpt = *setup_.gpt;
    const double element = setup_.half ? 2 : setup_.bytes_per_param[0];
    const double stream = setup_.half ? 4 : element;  // the residual stream is not lowered
    const double tokens = samples_at_once() * setup_.context;
    const double lowered_copy =
        setup_.half && !shards_optimizer() ? 2 : 0;  // of weights, kept for backward
    const double block =
        tokens * (2 * gpt.width * stream + gpt.kept_per_token * element) + lowered_copy * gpt.block;
    const double blocks =
        setup_.recompute ? gpt.layers * tokens * gpt.width * stream : gpt.layers * block;
    const double head = tokens * (gpt.width * (stream + 2 * element) + gpt.vocab * element) +
                        lowered_copy * gpt.root;
    const double in_backward =
        tokens * gpt.width * (stream + 5 * element) + (setup_.recompute ? block : 0);
    const double activations = blocks + std::max(head, in_backward);

    // The root, and two blocks: the one that computes, and the one that is gathered or reduced.
    const double whole_at_once = gpt.root + std::min(gpt.layers, 2.0) * gpt.block;
    const double gathered = whole_at_once * ((shards_weights() ? gathered_element() : 0) +
                                             (shards_gradients() ? setup_.bytes_per_param[1] : 0));
    const double state = weights() + gradients() + optimizer();
    if (strategy_ != "dp") return state + gathered + activations;
    // Without buckets, gradients appear only as activations go.
    return setup_.accumulate > 1 ? state + activations
                                 : std::max(state - gradients() + activations, state + in_backward);
  }

  double seconds() const {
    const double attention =
        setup_.gpt ? 2 * setup_.gpt->layers * setup_.gpt->width * setup_.context : 0;
    const double tokens = setup_.gpt ? samples_at_once() * setup_.context
                                     : setup_.tokens / setup_.ranks / setup_.accumulate;
    const double forward = tokens * (2 * setup_.parameters + attention) / setup_.flops;
    const double backward = forward * (setup_.recompute ? 3 : 2);

    const double units = setup_.gpt ? setup_.gpt->layers + 1 : 32;
    const auto on_link = [&](double bytes) {
      return bytes > 0 ? bytes / setup_.link_speed + units * setup_.link_latency : 0;
    };
    // Computation hides all communication but the first unit's gather and the last one's reduction.
    const double edge =
        setup_.gpt ? (setup_.gpt->root + setup_.gpt->block) / setup_.parameters : 1 / units;
    const auto pass = [&](double computing, double bytes) {
      const double link = on_link(bytes);
      return strategy_ == "dp" ? computing + link
                               : std::max(computing + edge * link, link + computing / units);
    };

    const auto [each_forward, each_backward, once] = traffic();
    const double returned = strategy_ == "dp" ? gradients() * (setup_.ranks - 1) : 0;
    return (setup_.accumulate - 1) *
               (pass(forward, each_forward) + pass(backward, each_backward + returned)) +
           pass(forward, each_forward + once.before) +
           pass(backward, each_backward + returned + once.after);
  }

  std::string_view strategy_;
  const Setup& setup_;
};

}  // namespace

Estimate estimate(const std::string& strategy, const Setup& setup) {
  return Planner(strategy, setup).estimate();
}

}  // namespace tools
