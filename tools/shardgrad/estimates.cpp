#include "estimates.h"

#include <algorithm>
#include <cmath>

#include "microbatch.h"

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

/// The setup as a data-parallel strategy sees it: without the tensor-parallel ranks, and with a
/// model that is only one such rank's part.
Setup one_part_of(Setup setup) {
  setup.ranks /= setup.tp;
  if (!setup.gpt) return setup;
  setup.gpt = setup.gpt->part_for(setup.tp);
  setup.parameters = setup.gpt->parameters();
  return setup;
}

class Planner {
 public:
  Planner(std::string_view strategy, const Setup& setup)
      : strategy_(strategy), setup_(one_part_of(setup)) {}

  Estimate estimate() const {
    Estimate result{state(), traffic().total(setup_.accumulate),
                    rounds().total(setup_.accumulate) + closing_rounds()};
    if (setup_.gpt) {
      const Microbatch part = microbatch();
      result.peak_bytes = peak();
      result.sent_bytes +=
          setup_.accumulate * (part.tensor_messages().bytes + part.ring_messages().bytes);
      result.rounds += setup_.accumulate * (tensor_rounds() + ring_rounds());
    }
    const bool sends = setup_.ranks * setup_.tp > 1;
    if (setup_.flops > 0 && setup_.tokens > 0 && (setup_.link_speed > 0 || !sends))
      result.step_seconds = seconds();
    return result;
  }

 private:
  /// Bytes or rounds. `forward` and `backward` are spent in every microbatch, and `once` only in a
  /// step's first forward and its last backward.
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
  double state() const { return weights() + gradients() + (setup_.offload ? 0 : optimizer()); }
  double gathered_element() const {
    return setup_.half && shards_weights() ? 2 : setup_.bytes_per_param[0];
  }

  Traffic traffic() const {
    const auto others = [](double ranks) { return (ranks - 1) / ranks; };
    const double gather = setup_.parameters * gathered_element() * others(shards());
    const double scatter = held(1, false) * others(shards());
    if (strategy_ == "dp") return {.forward = held(0, false) * (setup_.ranks - 1)};
    if (strategy_ == "single") return {.backward = 2 * scatter};  // among the ranks of --cp
    if (strategy_ == "ddp") return {.once = {.after = 2 * scatter}};
    if (strategy_ == "zero1") return {.once = {gather, scatter}};
    if (strategy_ == "zero2") return {.backward = scatter, .once = {.before = gather}};
    const double regathered =
        setup_.gpt ? 1 - setup_.gpt->root / setup_.parameters : 1;  // the root unit stays gathered
    return {gather,
            regathered * gather + scatter,
            {.after = 2 * gradients() * others(setup_.ranks / shards())}};
  }

  double units() const { return setup_.gpt ? setup_.gpt->layers + 1 : 32; }

  Traffic rounds() const {
    const double copies = setup_.ranks > 1 ? units() : 0;
    if (strategy_ == "dp") return {copies, copies};
    const Rounds among{shards()};
    if (strategy_ == "single") {
      const double tensors = 12 * units();  // an estimate; each has its own all-reduce
      return {.backward = tensors * among.all_reduce(gradients() / tensors)};
    }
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
    // Under hsdp, the copies of the model average their gradients on a separate group, alongside
    // the other collectives. So only the last unit's all-reduce adds rounds.
    return {gather,
            regather + scatter,
            {.after = Rounds{setup_.ranks / shards()}.all_reduce(root * gradient / shards())}};
  }

  /// The small all-reduces that end a step: of which parameters were used, of the loss, of the
  /// gradients' norm if they are sharded, and of whether to stop.
  double closing_rounds() const {
    if (strategy_ == "dp") return 0;
    return 3 * Rounds{setup_.ranks}.all_reduce(8) +
           (shards_optimizer() ? Rounds{shards()}.all_reduce(8) : 0);
  }

  double samples_at_once() const {
    return std::ceil(std::ceil(setup_.batch * setup_.cp / setup_.ranks) / setup_.accumulate);
  }
  Microbatch microbatch() const {
    return {setup_, samples_at_once(), setup_.half && !shards_optimizer()};
  }
  double tensor_rounds() const {
    const auto [bytes, count] = microbatch().tensor_messages();
    return count == 0 ? 0 : count * Rounds{setup_.tp}.all_reduce(bytes / count);
  }
  double ring_rounds() const {
    return microbatch().ring_messages().count * (Rounds{setup_.cp}.agreeing() + 1);
  }

  double peak() const {
    const DecoderShape& gpt = *setup_.gpt;
    const Microbatch part = microbatch();
    const double gradient = setup_.bytes_per_param[1];
    if ((strategy_ == "dp" || strategy_ == "single") && setup_.accumulate == 1) {
      // Without DDP's buckets, gradients are allocated during backward, while activations are
      // freed.
      const double head = gpt.vocab * gpt.width * gradient;
      const double before =
          std::max({part.head_forward(), part.head_backward() + head, part.block_backward() + head,
                    part.first_block_backward() + head + (gpt.layers - 1) * gpt.block * gradient});
      return state() + std::max(before - gradients(), part.embedding_backward());
    }
    // Sharded strategies hold these whole at one time: the root, the block that computes, the
    // weights of the next block, and the gradients of the previous one, whose activations are gone
    // by then.
    const double weight = shards_weights() ? gathered_element() : 0;
    const double both = weight + (shards_gradients() ? gradient : 0);
    const double neighbours =
        gpt.block * weight + std::max(gpt.block * (both - weight) - part.block_left(), 0.0);
    const double block = gpt.block * both + (gpt.layers > 1 ? neighbours : 0);
    return state() + std::max({part.head_forward() + gpt.root * weight,
                               part.head_backward() + part.separate_head_gradient() +
                                   gpt.root * both + gpt.block * weight,
                               part.block_backward() + gpt.root * both + block,
                               part.embedding_backward() + gpt.root * both});
  }

  double on_link(double bytes, double messages) const {
    return (bytes > 0 ? bytes / setup_.link_speed : 0) + messages * setup_.link_latency;
  }

  /// How long a microbatch waits for the other ranks of --tp and --cp. Only the ring's messages
  /// overlap with computing, namely with attention, which takes `seconds`.
  double waiting_within_model(double seconds) const {
    if (!setup_.gpt) return 0;
    const Microbatch part = microbatch();
    return on_link(part.tensor_messages().bytes, tensor_rounds()) +
           std::max(on_link(part.ring_messages().bytes, ring_rounds()) - seconds, 0.0);
  }

  /// The time of an offloaded update. The host reads and writes the optimizer's state, the weights
  /// and the gradients, and copies the weights and gradients to or from the card.
  double updating_on_host() const {
    const double copied = held(0, shards_optimizer()) + held(1, shards_optimizer());
    return setup_.offload ? (2 * optimizer() + 3 * copied) / setup_.host_speed : 0;
  }

  double seconds() const {
    const double attention =
        setup_.gpt ? 2 * setup_.gpt->layers * setup_.gpt->queries * setup_.context : 0;
    const double tokens =
        setup_.gpt ? microbatch().tokens() : setup_.tokens / setup_.ranks / setup_.accumulate;
    const double forward = tokens * (2 * setup_.parameters + attention) / setup_.flops;
    // Selective recomputing repeats only the cheap ops, which take about a tenth of a forward.
    const double again = !setup_.recompute ? 0 : setup_.selective ? 0.1 : 1;
    const double backward = forward * (2 + again);
    const double besides =
        setup_.accumulate * waiting_within_model(tokens * attention * (3 + again) / setup_.flops) +
        updating_on_host();

    // Computation hides all communication but the first unit's gather and the last one's reduction.
    const double edge =
        setup_.gpt ? (setup_.gpt->root + setup_.gpt->block) / setup_.parameters : 1 / units();
    const auto pass = [&](double computing, double link) {
      return strategy_ == "dp" || strategy_ == "single"
                 ? computing + link
                 : std::max(computing + edge * link, link + computing / units());
    };

    const Traffic bytes = traffic();
    const Traffic count = rounds();
    const double each_forward = on_link(bytes.forward, count.forward);
    const double returned = strategy_ == "dp" ? gradients() * (setup_.ranks - 1) : 0;
    const double each_backward = on_link(bytes.backward + returned, count.backward);
    return (setup_.accumulate - 1) * (pass(forward, each_forward) + pass(backward, each_backward)) +
           pass(forward, each_forward + on_link(bytes.once.before, count.once.before)) +
           pass(backward, each_backward + on_link(bytes.once.after, count.once.after)) +
           on_link(0, closing_rounds()) + besides;
  }

  std::string_view strategy_;
  Setup setup_;
};

}  // namespace

std::vector<std::string> strategies_for(const Setup& setup) {
  std::vector<std::string> names{"ddp", "zero1", "zero2", "fsdp"};
  if (setup.tp * setup.cp == 1) names.insert(names.begin(), "dp");
  if (setup.tp * setup.cp == setup.ranks) names.insert(names.begin(), "single");
  if (setup.shard_size > 0 && std::fmod(setup.ranks / setup.tp, setup.shard_size) == 0)
    names.emplace_back("hsdp");
  return names;
}

Estimate estimate(const std::string& strategy, const Setup& setup) {
  return Planner(strategy, setup).estimate();
}

}  // namespace tools
