#include "estimates.h"

#include <algorithm>
#include <cmath>

namespace tools {
namespace {

/// The rounds of messages in a collective on a tensor of `bytes`, each of which costs the latency.
/// These follow distributed/groups/: the ranks first agree, and then move the data.
struct Rounds {
  double agreeing() const { return ranks > 3 ? std::ceil(std::log2(ranks)) : ranks > 1 ? 1 : 0; }
  bool is_small(double bytes) const { return ranks == 1 || (ranks > 3 && bytes <= 4096); }

  double all_gather(double bytes) const {
    return agreeing() + (is_small(bytes / ranks) ? agreeing() : 1);
  }
  double reduce_scatter(double bytes) const {
    const double at_once = std::max(0x1p22, 0x1p16 * ranks);
    return agreeing() + (is_small(bytes) ? agreeing() : std::ceil(bytes / at_once));
  }
  double all_reduce(double bytes) const {
    return reduce_scatter(bytes) + (is_small(bytes) ? 0 : 1);
  }

  double ranks;
};

class Planner {
 public:
  Planner(std::string_view strategy, const Setup& setup) : strategy_(strategy), setup_(setup) {}

  Estimate estimate() const {
    Estimate result{weights() + gradients() + optimizer(), traffic().total(setup_.accumulate),
                    rounds().total(setup_.accumulate) + closing_rounds()};
    if (setup_.gpt) result.peak_bytes = peak();
    if (setup_.flops > 0 && setup_.tokens > 0 && (setup_.link_speed > 0 || setup_.ranks == 1))
      result.step_seconds = seconds();
    return result;
  }

 private:
  /// Bytes or rounds in each microbatch's forward and backward, and in the first forward and last
  /// backward.
  struct Traffic {
    double total(double microbatches) const {
      return microbatches * (forward + backward) + once.before + once.after;
    }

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

  double units() const { return setup_.gpt ? setup_.gpt->layers + 1 : 32; }

  Traffic rounds() const {
    const double copies = setup_.ranks > 1 ? units() : 0;
    if (strategy_ == "dp") return {copies, copies};
    const Rounds among{shards()};
    if (strategy_ == "ddp") {
      const double buckets = std::max(std::ceil(gradients() / (25 * 0x1p20)), 1.0);
      return {.once = {.after = buckets * among.all_reduce(gradients() / buckets)}};
    }
    const double block = setup_.gpt ? setup_.gpt->block : setup_.parameters / units();
    const double root = setup_.gpt ? setup_.gpt->root : block;
    const double gradient = setup_.bytes_per_param[1];
    const double regather = (units() - 1) * among.all_gather(block * gathered_element());
    const double gather = regather + among.all_gather(root * gathered_element());
    const double scatter = (units() - 1) * among.reduce_scatter(block * gradient) +
                           among.reduce_scatter(root * gradient);
    if (strategy_ == "zero1") return {.once = {gather, scatter}};
    if (strategy_ == "zero2") return {.backward = scatter, .once = {.before = gather}};
    // The copies average on a group of their own, so only the last unit's rounds come on top.
    return {gather,
            regather + scatter,
            {.after = Rounds{setup_.ranks / shards()}.all_reduce(root * gradient / shards())}};
  }

  /// After backward: which parameters were used, the loss, the gradients' norm if they are sharded,
  /// and whether to stop.
  double closing_rounds() const {
    if (strategy_ == "dp") return 0;
    return 3 * Rounds{setup_.ranks}.all_reduce(8) +
           (shards_optimizer() ? Rounds{shards()}.all_reduce(8) : 0);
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

    // Computation hides all communication but the first unit's gather and the last one's reduction.
    const double edge =
        setup_.gpt ? (setup_.gpt->root + setup_.gpt->block) / setup_.parameters : 1 / units();
    const auto pass = [&](double computing, double link) {
      return strategy_ == "dp" ? computing + link
                               : std::max(computing + edge * link, link + computing / units());
    };
    const auto on_link = [&](double bytes, double messages) {
      return (bytes > 0 ? bytes / setup_.link_speed : 0) + messages * setup_.link_latency;
    };

    const Traffic bytes = traffic();
    const Traffic count = rounds();
    const double each_forward = on_link(bytes.forward, count.forward);
    const double returned = strategy_ == "dp" ? gradients() * (setup_.ranks - 1) : 0;
    const double each_backward = on_link(bytes.backward + returned, count.backward);
    return (setup_.accumulate - 1) * (pass(forward, each_forward) + pass(backward, each_backward)) +
           pass(forward, each_forward + on_link(bytes.once.before, count.once.before)) +
           pass(backward, each_backward + on_link(bytes.once.after, count.once.after)) +
           on_link(0, closing_rounds());
  }

  std::string_view strategy_;
  const Setup& setup_;
};

}  // namespace

Estimate estimate(const std::string& strategy, const Setup& setup) {
  return Planner(strategy, setup).estimate();
}

}  // namespace tools
