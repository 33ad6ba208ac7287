// Start at `go_round`, the loop that passes keys and values along the ring. In each step
// `blocks_with` lists the blocks of the score matrix that this rank can now compute, and the
// ordinary attention kernel computes each block. The two `attend_in_ring` functions, forward and
// backward, combine the blocks' results. Arrays are [batch, heads, positions, features].

#include "shardgrad/autograd/split/ring_attention.h"

#include <limits>

#include "shardgrad/autograd/ops/creation.h"
#include "shardgrad/autograd/ops/elementwise.h"
#include "shardgrad/autograd/ops/indexing.h"

namespace shardgrad::detail::split {
namespace {

using kernels::AttentionProblem;
using Stretch = Cut::Stretch;

/// The scores of consecutive queries with consecutive keys: one call of the kernel.
struct ScoreBlock {
  Stretch queries;
  Stretch keys;
  bool causal;  // if set, the queries and the keys begin at the same position
};

Stretch without_first(const Stretch& stretch, std::int64_t count) {
  return {stretch.rank, stretch.first + count, stretch.own_first + count, stretch.length - count};
}

/// The blocks of this rank's queries with the keys of rank `owner`. Blocks that the causal mask
/// hides entirely are left out.
std::vector<ScoreBlock> blocks_with(const Ring& ring, int owner, bool causal) {
  std::vector<ScoreBlock> blocks;
  const std::vector<Stretch> all_keys = ring.keys.stretches();
  for (const Stretch& queries : ring.queries.stretches()) {
    if (queries.rank != ring.group->rank()) continue;
    for (const Stretch& keys : all_keys) {
      if (keys.rank != owner) continue;
      Stretch earlier = keys;  // the keys that every one of these queries sees
      if (causal)
        earlier.length = std::clamp<std::int64_t>(queries.first - keys.first, 0, keys.length);
      if (earlier.length > 0) blocks.push_back({queries, earlier, false});
      const Stretch later = without_first(keys, earlier.length);
      if (later.length > 0 && later.first < queries.first + queries.length)
        blocks.push_back({without_first(queries, later.first - queries.first), later, true});
    }
  }
  return blocks;
}

Array positions_in(const Array& heads, const Stretch& stretch) {
  return heads.narrow(2, stretch.own_first, stretch.length);
}

/// A new array shaped like `like`. In memory its positions come before its heads, which is the
/// layout that the kernels prefer.
Array heads_like(const Array& like, DType dtype) {
  return Array({like.size(0), like.size(2), like.size(1), like.size(3)}, dtype, like.device())
      .transpose(1, 2);
}

/// One rank's keys and values, or their gradients, packed in one array so that one message carries
/// both. It has room for the largest rank's part, since all ranks must send equal sizes.
class Parcel {
 public:
  Parcel(const Ring& ring, const AttentionProblem& problem, DType dtype)
      : depth_(problem.key.size(3)),
        all_({problem.key.size(0), ring.keys.largest_part(ring.group->size()), problem.key.size(1),
              depth_ + problem.value.size(3)},
             dtype, problem.key.device()) {}

  const Array& all() const { return all_; }
  Array keys(const Stretch& stretch) const { return heads(stretch).narrow(3, 0, depth_); }
  Array values(const Stretch& stretch) const {
    return heads(stretch).narrow(3, depth_, all_.size(3) - depth_);
  }

  /// Starts to send the contents to the next rank. After `wait`, the parcel holds what the previous
  /// rank sent.
  void pass_on(const Ring& ring, std::string_view label) {
    next_ = Array(all_.shape(), all_.dtype(), all_.device());
    arrive_ = ring.group->pass_to_next(all_, next_, label);
  }
  void wait() {
    if (!arrive_) return;
    std::exchange(arrive_, nullptr)();
    all_ = std::exchange(next_, {});
  }

 private:
  Array heads(const Stretch& stretch) const { return positions_in(all_.transpose(1, 2), stretch); }

  std::int64_t depth_;
  Array all_;
  Array next_;
  std::function<void()> arrive_;
};

Stretch all_own(const Array& heads) { return {0, 0, 0, heads.size(2)}; }

/// The kernel's arguments for one block, with memory for its statistics.
class BlockProblem {
 public:
  BlockProblem(const AttentionProblem& all, const Parcel& parcel, const ScoreBlock& block,
               Array out, const ChooseCudnn& choose)
      : query_(positions_in(all.query, block.queries)),
        key_(parcel.keys(block.keys)),
        value_(parcel.values(block.keys)),
        out_(std::move(out)),
        stats_(positions_in(all.stats, block.queries).shape(), all.stats.dtype(), out_.device()),
        problem_{query_, key_,      value_,       mask_,       out_,
                 stats_, all.scale, block.causal, all.dropout, all.random} {
    if (all.mask.defined()) {
      mask_ = all.mask.narrow(2, block.queries.first, block.queries.length)
                  .narrow(3, block.keys.first, block.keys.length);
    }
    problem_.random.first.offset = all.random.at(0, 0, block.queries.first, block.keys.first);
    problem_.with_cudnn = choose(problem_);
  }
  BlockProblem(const BlockProblem&) = delete;
  BlockProblem& operator=(const BlockProblem&) = delete;

  const AttentionProblem& problem() const { return problem_; }

  /// For each query, its highest score in this block (the peak), and the sum of exp(score - peak).
  /// cuDNN gives only log(sum of exp(score)), which serves as a peak with a sum of 1.
  std::pair<Tensor, Tensor> peaks_and_sums() const {
    if (problem_.with_cudnn) return {wrap(log_sums()), ones_like(wrap(log_sums()))};
    const Tensor inverse = wrap(stats_.narrow(3, 1, 1));
    return {wrap(stats_.narrow(3, 0, 1)), where(inverse == 0, 0, 1 / inverse)};
  }
  /// Gives the backward kernel the softmax statistics over all keys, so that it recomputes the
  /// probabilities of the whole softmax, and not those of this block alone.
  void set_stats(const Array& stats) const {
    if (!problem_.with_cudnn) return kernels::copy(stats, stats_);
    kernels::copy(array_of(wrap(stats.narrow(3, 0, 1)) - log(wrap(stats.narrow(3, 1, 1)))),
                  log_sums());
  }

 private:
  /// Where cuDNN keeps log(sum of exp(score)) for each query: the first half of `stats_`.
  Array log_sums() const {
    const Shape shape{stats_.size(0), stats_.size(1), stats_.size(2), 1};
    return stats_.flat().narrow(0, 0, shape.numel()).view(shape);
  }

  Array query_, key_, value_, mask_, out_, stats_;
  AttentionProblem problem_;
};

/// Passes the keys and values once round the ring. Calls `each_block(keys and values, block)` for
/// each of this rank's blocks, and `after_owner` after the blocks with each rank's keys.
void go_round(const Ring& ring, const AttentionProblem& problem,
              const std::function<void(const Parcel&, const ScoreBlock&)>& each_block,
              const std::function<void()>& after_owner) {
  const int ranks = ring.group->size();
  Parcel parcel(ring, problem, problem.key.dtype());
  kernels::copy(problem.key, parcel.keys(all_own(problem.key)));
  kernels::copy(problem.value, parcel.values(all_own(problem.key)));
  for (int step = 0; step < ranks; ++step) {
    if (step + 1 < ranks) parcel.pass_on(ring, "attention's keys and values");
    const int owner = (ring.group->rank() + ranks - step) % ranks;
    for (const ScoreBlock& block : blocks_with(ring, owner, problem.causal))
      each_block(parcel, block);
    parcel.wait();
    after_owner();
  }
}

}  // namespace

// For each query, forward keeps the highest score so far (`peaks`), the sum of exp(score - peak)
// (`sums`), and the values weighted by those exponentials (`totals`). A block that raises the peak
// scales the old sum and total down. The result is the total divided by the sum.
void attend_in_ring(const Ring& ring, const kernels::Attention& kernel, const ChooseCudnn& choose) {
  const AttentionProblem& all = kernel.problem;
  const DType wide = all.stats.dtype();
  const Device device = all.out.device();
  const Array peaks = all.stats.narrow(3, 0, 1);
  const Array sums = all.stats.narrow(3, 1, 1);
  const Array totals = all.out.dtype() == wide ? all.out : heads_like(all.out, wide);
  // The peaks start finite, not at -infinity, so that a query that sees no key gives 0 and not NaN.
  kernels::fill(peaks, wide == float64 ? std::numeric_limits<double>::lowest()
                                       : std::numeric_limits<float>::lowest());
  kernels::fill(sums, 0);
  kernels::fill(totals, 0);

  const auto add_block = [&](const Parcel& parcel, const ScoreBlock& block) {
    using namespace kernels::functor;
    const Array total = positions_in(totals, block.queries);
    const BlockProblem part(all, parcel, block, heads_like(total, all.out.dtype()), choose);
    kernels::launch(device, kernels::Attention{part.problem()});

    const auto [new_peak, new_sum] = part.peaks_and_sums();
    const Tensor peak = wrap(positions_in(peaks, block.queries));
    const Tensor sum = wrap(positions_in(sums, block.queries));
    const Tensor highest = maximum(peak, new_peak);
    const Tensor decay = exp(peak - highest);
    const Tensor weight = new_sum * exp(new_peak - highest);
    kernels::map(Mul{}, {total, array_of(decay)}, total);
    kernels::map(AddProduct{}, {total, part.problem().out, array_of(weight)}, total);
    kernels::copy(array_of(sum * decay + weight), array_of(sum));
    kernels::copy(array_of(highest), array_of(peak));
  };
  go_round(ring, all, add_block, [] {});

  // The statistics that backward reads hold the reciprocal of each sum.
  kernels::copy(array_of(where(wrap(sums) == 0, 0, 1 / wrap(sums))), sums);
  kernels::map(kernels::functor::Mul{}, {totals, sums}, all.out);
}

// The keys and values go round the ring again, and their gradients follow one step behind. Every
// rank adds its terms to those gradients, and one more step returns them to the keys' owner.
void attend_in_ring(const Ring& ring, const kernels::AttentionBackward& kernel,
                    const ChooseCudnn& choose) {
  const AttentionProblem& all = kernel.problem;
  const DType wide = all.stats.dtype();
  const bool is_wide = kernel.query_grad.dtype() == wide;
  const Array query_grad = is_wide ? kernel.query_grad : heads_like(all.query, wide);
  Parcel grads(ring, all, wide);
  kernels::fill(query_grad, 0);
  kernels::fill(grads.all(), 0);

  const auto add_block = [&](const Parcel& parcel, const ScoreBlock& block) {
    const BlockProblem part(all, parcel, block, positions_in(all.out, block.queries), choose);
    part.set_stats(positions_in(all.stats, block.queries));
    const auto like = [](const Array& x) { return heads_like(x, x.dtype()); };
    const AttentionProblem& problem = part.problem();
    const std::array terms{like(problem.query), like(problem.key), like(problem.value)};
    kernels::launch(all.out.device(),
                    kernels::AttentionBackward{problem, positions_in(kernel.grad, block.queries),
                                               terms[0], terms[1], terms[2]});
    kernels::write(terms[0], {positions_in(query_grad, block.queries), true});
    grads.wait();
    kernels::write(terms[1], {grads.keys(block.keys), true});
    kernels::write(terms[2], {grads.values(block.keys), true});
  };
  go_round(ring, all, add_block, [&] {
    grads.wait();
    grads.pass_on(ring, "the gradients of attention's keys and values");
  });

  if (!is_wide) kernels::copy(query_grad, kernel.query_grad);
  grads.wait();
  kernels::copy(grads.keys(all_own(all.key)), kernel.key_grad);
  kernels::copy(grads.values(all_own(all.key)), kernel.value_grad);
}

}  // namespace shardgrad::detail::split
